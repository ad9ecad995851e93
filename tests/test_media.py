"""Images on SmolVLM against transformers, and audio on a tiny random Gemma 4 against mlx-vlm."""

import base64
import io
import json
import shutil
import subprocess
import sys
import wave

import mlx.core as mx
import numpy as np
import pytest
import tokenizers
import torch
from mlx.utils import tree_flatten
from PIL import Image, ImageDraw

from mlxrunner.client import Runner, RunnerError
from mlxrunner.models.sources import find_checkpoint
from tests.configs import BY_KIND, tiny_config
from tests.conftest import edit_json
from tests.harness import Server
from tests.tiny import randomize, tokenizer_json

COLOUR = "What color is the circle? Answer in one word."


def circle(colour, mode="RGB", background="white"):
    image = Image.new(mode, (400, 300), background)
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill=colour)
    return image


def encoded(image, form="PNG", **options):
    image.save(buffer := io.BytesIO(), form, **options)
    return base64.b64encode(buffer.getvalue()).decode()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """SmolVLM, set to take a picture as one tile rather than seventeen."""
    source = find_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", download=True).files["config.json"].parent
    folder = tmp_path_factory.mktemp("smolvlm")
    for path in source.glob("*.*"):
        (folder / path.name).symlink_to(path) if path.suffix == ".safetensors" else shutil.copy(path, folder)
    edit_json(folder / "preprocessor_config.json", size={"longest_edge": 512})
    return folder


@pytest.fixture(scope="module")
def vlm(folder):
    with Server(folder) as server:
        yield server


def ask(server, *images, question=COLOUR, **options):
    content = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{image}"}} for image in images]
    messages = [{"role": "user", "content": [*content, {"type": "text", "text": question}]}]
    return server.post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=6, **options)


def answer(server, *images, **options):
    return ask(server, *images, **options)["choices"][0]["message"]["content"].lower()


def test_answers_agree_with_transformers(vlm, folder):
    from transformers import AutoModelForImageTextToText, AutoTokenizer
    from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

    reply = ask(vlm, encoded(circle("red")), logprobs=True, top_logprobs=3)
    assert "red" in reply["choices"][0]["message"]["content"].lower()
    tokenizer, edge = AutoTokenizer.from_pretrained(folder), "<fake_token_around_image>"
    prompt = f"<|im_start|>User:{edge}<global-img>{'<image>' * 64}{edge}{COLOUR}<end_of_utterance>\nAssistant:"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    assert reply["usage"]["prompt_tokens"] == ids.shape[1]
    pixels = Idefics3ImageProcessorPil.from_pretrained(folder)([[circle("red")]], return_tensors="pt")
    with torch.no_grad():
        model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        expected = model(ids, pixel_values=pixels["pixel_values"]).logits[0, -1].log_softmax(-1).topk(3)
    ours = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [entry["token"] for entry in ours] == [tokenizer.decode(token) for token in expected.indices]
    assert [entry["logprob"] for entry in ours] == pytest.approx(expected.values.tolist(), abs=0.1)


def test_the_cache_goes_by_content(vlm):
    first, again, other = (ask(vlm, encoded(circle(colour))) for colour in ("green", "green", "blue"))
    assert again["usage"]["prompt_tokens_details"]["cached_tokens"] == first["usage"]["prompt_tokens"] - 1
    assert other["usage"]["prompt_tokens_details"]["cached_tokens"] < 5
    assert "green" in again["choices"][0]["message"]["content"].lower()
    assert "blue" in other["choices"][0]["message"]["content"].lower()


def test_ordinary_pictures(vlm):
    def first_logprob(image):
        return ask(vlm, image, logprobs=True)["choices"][0]["logprobs"]["content"][0]["logprob"]

    plain, turned = first_logprob(encoded(circle("red"))), Image.Exif()
    turned[0x0112] = 6
    assert first_logprob(encoded(circle("red", "RGBA", (0, 0, 0, 0)))) == pytest.approx(plain, abs=0.02)
    halves = circle("red").crop((0, 0, 200, 300))
    sideways = encoded(halves.rotate(90, expand=True), "JPEG", exif=turned, quality=100, subsampling=0)
    assert first_logprob(sideways) == pytest.approx(first_logprob(encoded(halves)), abs=0.05)
    assert "red" in answer(vlm, encoded(circle("red"), "WEBP"))
    assert "black" in answer(vlm, encoded(circle("black", "L")))


def test_ollamas_media_a_grammar_scoring_and_files(vlm, folder, tmp_path):
    circle("blue").save(path := tmp_path / "a b.png")
    prompt = f"<|im_start|>User:[img-3]{COLOUR}<end_of_utterance>\nAssistant:"
    media = [{"data": encoded(circle("blue")), "id": 3, "Kind": "image"}]
    lines = vlm.lines(Prompt=prompt, Media=media, regex=" (Red|Blue)")
    assert "".join(line["content"] for line in lines) == " Blue"
    question = {"type": "choice", "instructions": "What color is the circle?", "criteria": ["red", "blue"]}
    assert (
        vlm.runner.decide("", {"q": question}, files=[path], assistant_prefix=" Answer:", letter_prefix=" ")["q"][
            "choice"
        ]
        == "blue"
    )
    command = [sys.executable, "-m", "mlxrunner", "run", folder, COLOUR, "--file", path, "--temperature", "0"]
    assert "blue" in subprocess.run(command, capture_output=True, text=True, timeout=200).stdout.lower()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (lambda: "pictures/a.png", "no path or URL is opened"),
        (lambda: base64.b64encode(b"not a picture").decode(), "is not one of PNG"),
        (lambda: encoded(circle("red"))[:400], "cannot be read as image"),
        (lambda: encoded(Image.new("1", (9000, 9000))), "9000 by 9000 pixels"),
    ],
)
def test_bad_pictures_are_refused(url, cause, vlm):
    with pytest.raises(RunnerError, match=cause) as caught:
        vlm.runner.chat([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url()}}]}])
    assert caught.value.status == 400


def test_media_need_a_model_that_takes_them_and_the_extra(server, folder):
    body = {"prompt": "[img-0]", "media": [{"data": encoded(circle("red"))}]}
    refused = server.http.post("/completion", json=body)
    assert (refused.status_code, refused.text.endswith("it takes text")) == (400, True)
    code = "import sys; sys.modules['mlx_vlm'] = None; from mlxrunner import cli; cli.main()"
    with subprocess.Popen([sys.executable, "-c", code, "serve", "--model", folder, "--port=0"], stdout=-1) as process:
        try:
            runner = Runner.connect(json.loads(process.stdout.readline())["url"])
            assert runner.generate("One, two,", num_predict=2)
            with pytest.raises(RunnerError, match="vision extra"):
                runner.generate(**body)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    from mlx_vlm import utils
    from mlx_vlm.models import gemma4

    folder, tokenizer = tmp_path_factory.mktemp("gemma4"), tokenizers.Tokenizer.from_str(tokenizer_json())
    names = {f"{name}_token": f"<{name}>" for name in ("boi", "image", "eoi", "boa", "audio", "eoa", "pad")}
    tokenizer.add_special_tokens(list(names.values()))
    small = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = {
        "model_type": "gemma4",
        "vocab_size": 320,
        "text_config": tiny_config("gemma4_text") | {"use_double_wide_mlp": False, **BY_KIND},
        "audio_config": small | {"output_proj_dims": 32, "use_clipped_linears": False},
        "vision_config": small | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16},
        **{f"{kind}_token_id": tokenizer.token_to_id(f"<{kind}>") for kind in ("image", "audio")},
    }
    parts = ["text", "vision", "audio"]
    model = gemma4.Model(utils.update_module_configs(gemma4.ModelConfig.from_dict(config), gemma4, config, parts))
    randomize(model, 0)
    weights = dict(tree_flatten(model.parameters()))
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config": config,
        "tokenizer_config": {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", **names},
        "processor_config": {"processor_class": "Gemma4Processor", "image_processor": {"max_soft_tokens": 70}},
    }
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder, model, utils.load_processor(folder, add_detokenizer=False)


@pytest.mark.parametrize("kind", ["audio", "image"])
def test_gemma_4_equals_mlx_vlm(kind, gemma, kernels, tmp_path):
    from mlx_vlm.utils import load_audio, process_inputs

    folder, model, processor = gemma
    if kind == "audio":
        with wave.open(str(path := tmp_path / "tone.wav"), "wb") as file:
            file.setparams((2, 2, 44100, 0, "NONE", ""))
            file.writeframes((np.sin(np.arange(44100) ** 1.2 / 50) * 9000).astype("<i2").repeat(2).tobytes())
        given = {"audio": [load_audio(path, 16000)]}
    else:
        circle("red").save(path := tmp_path / "circle.png")
        given = {"images": [circle("red")]}
    inputs = dict(process_inputs(processor, [f"Here: <{kind}> So"], **given))
    logits = model(inputs.pop("input_ids"), inputs.pop("pixel_values", None), **inputs).logits[0, -1]
    expected = sorted((logits - mx.logsumexp(logits)).tolist(), reverse=True)[:5]
    with Server(folder, prefill_chunk=16) as server:
        media = [{"kind": kind, "data": base64.b64encode(path.read_bytes()).decode()}]
        top = server.lines(prompt="Here: [img-0] So", media=media, num_predict=1, top_logprobs=5)[0]["logprobs"][0]
        assert [entry["logprob"] for entry in top["top_logprobs"]] == pytest.approx(expected, abs=0.01)
        if kind == "audio":
            with pytest.raises(RunnerError, match="cannot be read as audio"):
                server.runner.generate("[img-0]", media=[{"kind": kind, "data": "UklGRg=="}])
