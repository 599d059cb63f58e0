"""What a person does to give the page an image."""


def upload(page, name, content):
    page.set_input_files("#files", {"name": name, "mimeType": "application/octet-stream", "buffer": content})


def drop(page, path):
    """As from a file manager: a script's own drop event cannot carry a folder."""
    page.locator("#classes").hover(trial=True)  # waits until the page is drawn and has stopped moving
    devtools = page.context.new_cdp_session(page)
    data = {"items": [], "files": [str(path.resolve())], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": kind, "x": 100, "y": 300, "data": data})
