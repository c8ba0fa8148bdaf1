"""Pixel normalization constants. Importable without torch."""

Colour = tuple[float, float, float]
Normalization = tuple[Colour, Colour]  # mean and standard deviation of pixel values in [0, 1]

IDENTITY: Normalization = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
IMAGENET: Normalization = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI: Normalization = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
