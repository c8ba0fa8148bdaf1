"""Write labelled synthetic edits for training the shot model.

python -m recipes.shot_data DATA OUT train|val|test COUNT STYLE [COUNT STYLE]...

A style is plain, hard, montage or converted.
"""

import copy
import json
import sys
from functools import partial
from pathlib import Path

from actline.parallel import get_core_count, map_concurrently
from recipes.conversions import ConvertedEdit, generate_converted_edit
from recipes.edits import EditSynthesizer, encode_h264
from recipes.footage import read_stills, read_takes

LENGTH = 256
_FIRST_SEEDS = {"plain": 0, "hard": 500_000, "montage": 800_000, "converted": 900_000}


def write_edit(template: EditSynthesizer, out: Path, subset: str, seed: int) -> None:
    # The model learns each half of a fade through black, and prediction joins them.
    editor, join_fades = copy.copy(template), subset != "train"
    if editor.style == "converted":
        frames, transitions, timestamps = generate_converted_edit(editor, seed, LENGTH, join_fades)
    else:
        frames, transitions, timestamps = ConvertedEdit(*editor.generate(seed, LENGTH, join_fades))
    crf, key_interval = editor.choose([10, 14, 18, 22, 26, 30]), editor.choose([12, 50, 250])
    # Text and duplicate frames have far less noise at real resolutions.
    if editor.style == "converted":
        crf = min(crf, 18)
    (out / f"{seed}.mp4").write_bytes(encode_h264(frames, crf, key_interval, timestamps=timestamps))
    labels = {"frames": len(frames), "transitions": transitions, "subset": subset}
    (out / f"{seed}.json").write_text(json.dumps(labels))


def main(data: Path, out: Path, subset: str, *counts_and_styles: str) -> None:
    out.mkdir(parents=True, exist_ok=True)
    split = "train" if subset == "train" else "test"
    takes, stills = read_takes(data, split), read_stills(data, split)
    for count, style in zip(counts_and_styles[::2], counts_and_styles[1::2], strict=True):
        first_seed = 10**6 * ("train", "val", "test").index(subset) + _FIRST_SEEDS[style]
        write = partial(write_edit, EditSynthesizer(takes, stills, style), out, subset)
        list(map_concurrently(write, range(first_seed, first_seed + int(count)), get_core_count()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
