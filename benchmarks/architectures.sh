#!/bin/sh
# Four networks of about 0.9 M parameters under one recipe and budget: architectures.sh TRAIN_DATA TEST_DATA EPOCHS
set -eu
train=$1 test=$2 epochs=$3

run() {
    name=$1
    shift
    bplat train --data "$train" --epochs "$epochs" --batch-size 64 --out "runs/compare-$name" "$@"
    echo "$name: $(bplat eval --data "$test" --model "runs/compare-$name/model.safetensors" | grep top-1)"
}

run bplat --variant n
run windows-only --variant n --set model.cluster_heads=0
run vit --arch vit_tiny_patch16_224 --set model.patch_size=4 --set model.embed_dim=128 --set model.depth=6 \
    --set model.num_heads=4 --set model.mlp_ratio=2.5
# A ResNet's stem divides the side by four. Enlarged images and a stride of 16 give it the others' amount of arithmetic.
run resnet --arch resnet18 --img-size 64 --set 'model.channels=[48,64,88,104]' --set model.output_stride=16
