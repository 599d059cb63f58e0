"""`python export/to_tensorrt.py --onnx FILE.onnx`: the same command as `bplat engine`."""

if __name__ == "__main__":
    try:
        from bplat.cli import run_script
        from bplat.cli.export import engine
    except ModuleNotFoundError:
        raise SystemExit("error: bplat is not installed here: in its checkout, run pip install '.[tensorrt]'") from None
    run_script(engine)
