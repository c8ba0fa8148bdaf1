#!/usr/bin/env bash
# Rebuilds the shipped splitters: recipes/splitters.sh DATA WORK, from the root of a checkout.
set -euo pipefail
data_dir=$1 work_dir=$2
train_splitter() { actline train splitter "$@"; }

# Shots: plain edits, then harder ones and montages, then conversions, then the Perceiver.
generate_edits() { python -m recipes.shot_data "$data_dir" "$work_dir/$1" "${@:2}"; }
generate_edits edits train 5000 plain
generate_edits edits val 300 plain
generate_edits hard train 2400 hard 160 montage
generate_edits hard val 200 hard
generate_edits converted train 2400 converted 2000 plain 1800 hard 160 montage
generate_edits converted val 250 converted 150 hard
train_splitter "$work_dir/edits" --out "$work_dir/plain" --init none --epochs 7 \
  --set learning_rate=3e-3 --set perceiver_epochs=0
train_splitter "$work_dir/hard" --out "$work_dir/harder" --init "$work_dir/plain" --epochs 3 \
  --set learning_rate=1e-3 --set perceiver_epochs=0
train_splitter "$work_dir/converted" --out "$work_dir/scores" --init "$work_dir/harder" --epochs 7 \
  --set learning_rate=1.5e-3 --set perceiver_epochs=0
# Synthetic edits have far more transitions than real video, and would select a threshold of 0.6.
# At 0.8 their F1 is 0.003 lower, and uncut clips have half as many false positives.
perceiver_options=(--init "$work_dir/scores" --epochs 0 --set blend=0.25 --set threshold=0.8)
train_splitter "$work_dir/converted" --out "$work_dir/shot" "${perceiver_options[@]}"
python -m recipes.ship shot "$work_dir/shot"

# Events
python -m recipes.event_data "$data_dir" "$work_dir/takes" train 700
python -m recipes.event_data "$data_dir" "$work_dir/takes" val 80
train_splitter "$work_dir/takes" --level event --out "$work_dir/synthetic" --init none --epochs 8
# GMDCSA24 is the only set of real boundaries here whose licence (MIT) allows shipping weights.
train_splitter "$data_dir/falls/marks.csv" --out "$work_dir/event" --init "$work_dir/synthetic" \
  --epochs 6 --set clip_length=40 --set tolerance=1 --set learning_rate=1e-3 \
  --set keep_epoch=last --set perceiver_epochs=1
python -m recipes.ship event "$work_dir/event"

# Scenes. OVSD's labels are noisier, and are kept as a test on other kinds of film.
mkdir -p "$work_dir/bbc"
cp -f "$data_dir"/scenes/bbc_* "$work_dir/bbc"
# The scores alone have a higher AP than any blend, on the held-out episode and on OVSD.
train_splitter "$work_dir/bbc" --out "$work_dir/scene" --set blend=0 --set threshold=0.5
python -m recipes.ship scene "$work_dir/scene"
