"""`python export/to_onnx.py --variant s`: the same command as `bplat export`."""

if __name__ == "__main__":
    try:
        from bplat.cli import run_script
        from bplat.cli.export import export
    except ModuleNotFoundError:
        raise SystemExit("error: bplat is not installed here: in its checkout, run pip install -e '.[train]'") from None
    run_script(export)
