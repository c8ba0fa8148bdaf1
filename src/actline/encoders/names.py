"""Encoder names for `--help` and errors. Help must not wait for the registry's imports."""

ENCODER_NAMES = ("xclip", "siglip2", "clip", "vjepa2", "vjepa2-full")
ZERO_SHOT_MODEL_NAMES = ("xclip", "siglip2")
UNTRAINED = ("mqtsformer-b16", "mapformer-s12")  # recognisers that ship without weights

_CHECKPOINTS = "a Hugging Face id, or a directory that transformers saved"
ENCODER_CHOICES = f"{', '.join(ENCODER_NAMES)}, {_CHECKPOINTS}"
RECOGNIZER_CHOICES = f"{', '.join(ZERO_SHOT_MODEL_NAMES)}, a model directory, {_CHECKPOINTS}"
