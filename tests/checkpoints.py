"""Small transformers checkpoints with random weights, and a mock Hugging Face Hub."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from string import ascii_lowercase

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

LABELS = ("Archery", "juggling balls", "Yo_Yo")
IMAGE_SIZE, FRAME_COUNT = 32, 4
_LAYERS = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_VISION = _LAYERS | {"num_hidden_layers": 2, "image_size": IMAGE_SIZE, "patch_size": 16}
_TEXT = _LAYERS | {"num_hidden_layers": 1, "max_position_embeddings": 48, "vocab_size": 32}
_TEXT |= {"bos_token_id": 1, "eos_token_id": 3, "pad_token_id": 2}
_CLASSIFIER = {"id2label": dict(enumerate(LABELS)), "num_frames": FRAME_COUNT}
_PIXELS = {"image_mean": [0.3, 0.5, 0.6], "image_std": [0.2, 0.4, 0.3]}
_CROP = _PIXELS | {"size": {"shortest_edge": IMAGE_SIZE}, "crop_size": IMAGE_SIZE}
_SQUARE = _PIXELS | {"size": {"height": IMAGE_SIZE, "width": IMAGE_SIZE}}
_MIT = {"mit_hidden_size": 8, "mit_intermediate_size": 8, "mit_num_attention_heads": 2}
_PRISM = {"num_spatial_layers": 1, "num_temporal_layers": 1, "tubelet_size": [1, 16, 16]}
_JEPA = {"frames_per_clip": FRAME_COUNT, "crop_size": IMAGE_SIZE, "num_pooler_layers": 1}
_JEPA |= {"pred_hidden_size": 12, "pred_num_attention_heads": 1, "pred_num_hidden_layers": 1}
_TOWERS = {"vision_config": _VISION, "text_config": _TEXT}
# The model's class and configuration, then the processor's.
_RECIPES = {
    "videomae": (
        "VideoMAEForVideoClassification",
        _VISION | _CLASSIFIER,
        "VideoMAEImageProcessor",
        _CROP,
    ),
    "videomae-base": ("VideoMAEModel", _VISION | _CLASSIFIER, "VideoMAEVideoProcessor", _CROP),
    "timesformer": (
        "TimesformerForVideoClassification",
        _VISION | _CLASSIFIER,
        "TimesformerVideoProcessor",
        _CROP,
    ),
    "vivit": ("VivitForVideoClassification", _VISION | _CLASSIFIER, "VivitImageProcessor", _CROP),
    "vjepa2": (
        "VJEPA2ForVideoClassification",
        _VISION | _JEPA | {"id2label": dict(enumerate(LABELS))},
        "VJEPA2VideoProcessor",
        _PIXELS | {"crop_size": IMAGE_SIZE},
    ),
    "videoprism": (
        "VideoPrismForVideoClassification",
        _LAYERS | _CLASSIFIER | _PRISM | {"image_size": IMAGE_SIZE},
        "LlavaOnevisionVideoProcessor",
        _SQUARE,
    ),
    "xclip": (
        "XCLIPModel",
        _TOWERS
        | {"vision_config": _VISION | _MIT | {"num_frames": FRAME_COUNT}, "projection_dim": 8}
        | {"prompt_layers": 1, "prompt_num_attention_heads": 2},
        "VideoMAEImageProcessor",
        _CROP,
    ),
    "clip": ("CLIPModel", _TOWERS | {"projection_dim": 8}, "CLIPImageProcessor", _CROP),
    "siglip": ("SiglipModel", _TOWERS, "SiglipImageProcessor", _SQUARE),
}


def build_tokenizer():
    """A tokenizer of single letters."""
    tokens = ["<unk>", "<s>", "<pad>", "</s>", *ascii_lowercase]
    tokenizer = Tokenizer(models.BPE({t: i for i, t in enumerate(tokens)}, [], unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 3)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>")


def save_checkpoint(kind, directory, seed=0, **options):
    """Save a checkpoint with `save_pretrained`, and return its model and processor."""
    model_name, config, processor_name, pixels = _RECIPES[kind]
    model_class = getattr(transformers, model_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**config)).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.dim() > 1 or "logit_scale" in name:  # The default gives uniform outputs.
            parameter.normal_(1.5 * ("logit_scale" in name), 0.3)
    model.save_pretrained(directory, **options)
    processor = getattr(transformers, processor_name)(**pixels)
    processor.save_pretrained(directory)
    if "text_config" in config:
        build_tokenizer().save_pretrained(directory)
    return model, processor


@contextmanager
def serve_hub(root):
    """Serve `root`/OWNER/NAME on loopback, and yield the URL and the list of requested paths."""
    requests, commit = [], "c0ffee".ljust(40, "0")

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            repository, _, rest = self.path.partition("/resolve/")
            path = root / repository.lstrip("/") / rest.partition("/")[2]
            content = path.read_bytes() if rest and path.is_file() else b""
            self.send_response(200 if content else 404 if path.parent.is_dir() else 401)
            if content:
                self.send_header("X-Repo-Commit", commit)
                self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content)

        do_GET = do_HEAD

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()
