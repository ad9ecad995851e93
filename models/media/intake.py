"""Decodes and checks pictures and sounds, and runs the model's own processor on them."""

import hashlib
import io
import tempfile
import threading
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
from mlx_audio.audio_io import read as read_audio
from mlx_vlm.utils import get_model_and_args, load_audio, load_processor, process_inputs
from PIL import Image, ImageOps, UnidentifiedImageError

from mlxrunner.models.checkpoint import Checkpoint
from mlxrunner.models.media.prompt import Kind, Medium

MOST_PIXELS = 64_000_000
LONGEST_AUDIO = 30  # seconds; processors drop what comes later
_PICTURE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")
_REMEMBERED = 256


def _picture(data: bytes) -> Image.Image:
    """As a viewer shows it: upright, and on white where it is transparent."""
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_PICTURE_FORMATS)
    except UnidentifiedImageError as error:
        raise ValueError(f"it is not one of {', '.join(_PICTURE_FORMATS)}") from error
    if image.width * image.height > MOST_PIXELS:
        raise ValueError(f"it has {image.width} by {image.height} pixels, and the limit is {MOST_PIXELS:,} in all")
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # converting would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")


def _sound(data: bytes, rate: int) -> Any:
    # Other containers would be handed to ffmpeg, and some of those can name files and URLs.
    if not (data.startswith((b"RIFF", b"fLaC", b"ID3")) or data[:2] in (b"\xff\xfb", b"\xff\xf3", b"\xff\xf2")):
        raise ValueError("it is not WAV, FLAC or MP3")
    samples, own_rate = read_audio(io.BytesIO(data), dtype="float32", duration=LONGEST_AUDIO + 1)
    if len(samples) > LONGEST_AUDIO * own_rate:
        raise ValueError(f"it is longer than {LONGEST_AUDIO} seconds")
    return load_audio(io.BytesIO(data), rate)


class Intake:
    def __init__(self, checkpoint: Checkpoint) -> None:
        get_model_and_args(checkpoint.config)  # registers mlx-vlm's processor for this architecture
        with tempfile.TemporaryDirectory() as folder:
            for name in checkpoint.files:
                if name == Path(name).name and name.endswith((".json", ".jinja")):
                    (Path(folder) / name).write_text(checkpoint.text(name) or "", encoding="utf-8")
            self._processor = load_processor(folder, add_detokenizer=False, trust_remote_code=False)
        self._lock = threading.Lock()  # the processor's tokenizer is not safe to share
        self._layouts: OrderedDict[int, tuple[list[int], list[int]]] = OrderedDict()

    def marker(self, kind: Kind) -> str:
        """The control token that stands for a medium in a prompt's text, and then for each of its embeddings."""
        return str(getattr(self._processor, f"{kind}_token"))

    def inputs(self, kind: Kind, data: bytes) -> dict[str, Any]:
        """The arguments of mlx-vlm's `get_input_embeddings`, in NumPy."""
        with self._lock:
            if kind == "image":
                given = {"images": [_picture(data)]}
            else:
                given = {"audio": [_sound(data, self._processor.feature_extractor.sampling_rate)]}
            arrays = process_inputs(self._processor, [self.marker(kind)], **given)
            inputs = {key: np.asarray(value) for key, value in arrays.items()}
        opens = (
            inputs["input_ids"][0, 0] == self._processor.tokenizer.bos_token_id
        )  # some add it whatever they are told
        return inputs | {"input_ids": inputs["input_ids"][:, int(opens) :]}

    def medium(self, kind: Kind, data: bytes) -> Medium:
        """Pixels are many times the file's size, so a waiting request holds only the file."""
        digest = int.from_bytes(b"\1" + hashlib.sha256(kind.encode() + data).digest())
        if (layout := self._layouts.get(digest)) is None:
            ids = self.inputs(kind, data)["input_ids"][0]
            embedded = ids == self._processor.tokenizer.convert_tokens_to_ids(self.marker(kind))
            layout = self._layouts[digest] = np.where(embedded, 0, ids).tolist(), np.flatnonzero(embedded).tolist()
            if len(self._layouts) > _REMEMBERED:
                self._layouts.popitem(last=False)
        return Medium(kind, digest, data, *layout)
