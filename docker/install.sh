#!/bin/sh
# Install bplat into a new virtual environment, for an image: install.sh cpu|tensorrt|tensorrt-rtx SOURCE VENV
set -eu
target=$1 source=$2 venv=$3
python3 -m venv "$venv"
pip="$venv/bin/pip --no-cache-dir"
case $target in
    cpu)
        $pip install "$source"
        # The default wheel carries CUDA kernels, which this image would never use.
        $pip uninstall --yes onnxruntime-gpu
        $pip install onnxruntime
        ;;
    tensorrt | tensorrt-rtx) $pip install "${source}[cuda,$target]" ;;
    *) echo "TENSORRT must be tensorrt or tensorrt-rtx, not $target" >&2 && exit 1 ;;
esac
$pip uninstall --yes pip
