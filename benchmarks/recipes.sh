#!/bin/sh
# Variations of the `fast` recipe on a quarter-cost `n`: recipes.sh TRAIN_DATA VALIDATION_DATA EPOCHS [NAME...]
# VALIDATION_DATA is more of the training set, never the test set. With no names, every variation runs.
set -eu
train=$1 validation=$2 epochs=$3
shift 3
wanted=" $* "

run() {
    name=$1
    shift
    case $wanted in "  " | *" $name "*) ;; *) return ;; esac
    bplat train --data "$train" --epochs "$epochs" --set keep=last --set model.width=64 --set model.depth=3 \
        --out "runs/recipe-$name" "$@"
    echo "$name: $(bplat eval --data "$validation" --split all --model "runs/recipe-$name/model.safetensors" | grep top-1)"
}

run default
run another-seed --seed 1
run adamw --set optimizer=adamw
run half-rate --lr 1.5e-3
run double-rate --lr 6e-3
run cosine --set schedule=cosine
run flip-only --set shift=0 --no-color
run double-shift --set shift=0.2
run mixing --set mixup=0.2 --set cutmix=1.0
run randaugment --set augment=deit
run quick-centroids --set centroid_decay=0.9
run paper-centroids --set centroid_warmup=false
