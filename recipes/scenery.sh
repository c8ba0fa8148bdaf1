#!/usr/bin/env bash
# Fills the directory $1 with one copy of each image in two of Debian 12's wallpaper packages.
set -euo pipefail
mkdir -p "$1"
output_dir=$(realpath "$1")
temp_dir=$(mktemp -d)
trap 'rm -rf "$temp_dir"' EXIT
cd "$temp_dir"
apt-get download mate-backgrounds plasma-workspace-wallpapers
for package in *.deb; do dpkg -x "$package" .; done
cp usr/share/backgrounds/mate/nature/* "$output_dir"
for wallpaper in usr/share/wallpapers/*/; do
  largest=$(find "$wallpaper/contents/images" -type f | sort -V | tail -n 1)
  cp "$largest" "$output_dir/$(basename "$wallpaper").${largest##*.}"
done
