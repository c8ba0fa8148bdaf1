"""Only `encoders/` and the built-in models name a pretrained encoder."""

import re

from oracle import ROOT

PACKAGE = ROOT / "src/actline"
ENCODER_PATTERN = re.compile(r"\bx-?clip|siglip|v-?jepa", re.IGNORECASE)


def test_source_outside_encoders_names_no_encoder():
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE / "encoders"]
    assert len(paths) > 100
    matches = [
        f"{path.relative_to(PACKAGE)}: {line.strip()}"
        for path in paths
        for line in path.read_text(encoding="utf-8").splitlines()
        if ENCODER_PATTERN.search(line)
    ]
    assert matches == []
