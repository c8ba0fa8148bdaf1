"""Copy a trained model into the package, recording its training data in the metadata.

python -m recipes.ship NAME MODEL
"""

import json
import shutil
import sys
from pathlib import Path

from actline.files import ASSETS
from actline.runtime.model_directory import METADATA_NAME, WEIGHTS_NAME

_ORIGINS = {
    "shot": "trained by the actline project on edits made up from Kinetics-400, UCF101, ARID, KTH "
    "and Stanford 40",
    "event": "trained by the actline project on long takes made up from KTH, ARID and UCF101, "
    "then on the action changes of GMDCSA24",
    "scene": "trained by the actline project on the scene labels of BBC Planet Earth",
    "trx": "trained by the actline project on 9 classes of UCF101, on top of X-CLIP B/32",
    "trx-stills": "trained by the actline project on frames of UCF101, on top of SigLIP2",
}

if __name__ == "__main__":
    name, model = sys.argv[1], Path(sys.argv[2])
    (ASSETS / name).mkdir(exist_ok=True)
    shutil.copyfile(model / WEIGHTS_NAME, ASSETS / name / WEIGHTS_NAME)
    metadata = json.loads((model / METADATA_NAME).read_text())
    metadata |= {"origin": _ORIGINS[name], "licence": "MIT; the training data has its own terms"}
    (ASSETS / name / METADATA_NAME).write_text(json.dumps(metadata, indent=1) + "\n")
