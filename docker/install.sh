#!/bin/sh
# Install bplat into a new virtual environment, for an image: install.sh cpu|gpu SOURCE VENV
set -eu
target=$1 source=$2 venv=$3
python3 -m venv "$venv"
pip="$venv/bin/pip --no-cache-dir"
if [ "$target" = gpu ]; then
    $pip install "${source}[cuda,tensorrt]"
else
    $pip install "$source"
    # The default wheel carries CUDA kernels, which this image would never use.
    $pip uninstall --yes onnxruntime-gpu
    $pip install onnxruntime
fi
$pip uninstall --yes pip
