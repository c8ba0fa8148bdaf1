#!/usr/bin/env bash
# Makes docs/demo.webp: shots of the Blender films in the directory $1, joined, as
# `actline analyze --export mp4` draws them, uncorrected. $2 is a working directory. Needs ffmpeg.
set -euo pipefail
films=$1 work_directory=$2
labels="walking in snow,talking,climbing,crossing a desert"
# The file, the start and the duration of each excerpt.
excerpts=(
  "sintel_trailer.mp4 5.9 2.4"
  "tears_of_steel.webm 16 2.2"
  "tears_of_steel.webm 59.6 1.7"
  "sintel_trailer.mp4 37.2 2.2"
)

inputs=() filters="" streams=""
for index in "${!excerpts[@]}"; do
  read -r name start duration <<<"${excerpts[index]}"
  inputs+=(-ss "$start" -t "$duration" -i "$films/$name")
  filters+="[$index:v]scale=800:336,setsar=1,fps=24[v$index];"
  streams+="[v$index]"
done
mkdir -p "$work_directory"
run_directory=$(mktemp -d "$work_directory/demo.XXXXXX")
ffmpeg -nostdin -v error "${inputs[@]}" -filter_complex "$filters${streams}concat=n=${#excerpts[@]}" \
  -an -crf 16 -preset veryfast "$run_directory/films.mp4"
actline analyze "$run_directory/films.mp4" --people --labels "$labels" --export mp4 --out "$run_directory"
ffmpeg -nostdin -v error -y -i "$run_directory/films/timeline.mp4" -vf fps=12,format=bgra \
  -c:v libwebp -quality 75 -loop 0 "$(dirname "$0")/../docs/demo.webp"
