"""The stop scan, streaming decode, BOS, shielding and chat templates."""

import random
import shutil

import pytest
import tokenizers

from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.vocabulary import load_vocabulary
from mlxrunner.stops import StopScan
from mlxrunner.tokenizer.template import ChatTemplate, TemplateError
from mlxrunner.tokenizer.text import TextStream, Tokenizer
from tests.conftest import edit_json
from tests.tiny import TEMPLATE


def vocabulary(folder):
    return load_vocabulary(find_checkpoint(str(folder), download=False))


def test_stop_scan_equals_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(low, high):
        return "".join(rng.choices("abé", k=rng.randint(low, high)))

    for _ in range(3000):
        stops, pieces = [word(1, 5) for _ in range(rng.randint(0, 3))], [word(0, 4) for _ in range(6)]
        scan, text, sent = StopScan(stops), "".join(pieces), ""
        for piece in pieces:
            sent += "" if scan.found else scan.push(piece)
        hits = sorted((text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text)
        if hits:
            assert (sent, scan.found) == (text[: hits[0][1]], hits[0][2])
        else:
            assert sent + scan.held == text
            assert not scan.held or any(stop.startswith(scan.held) for stop in stops)


def sentencepiece_style():
    pieces = ["<unk>", "▁", "▁a", "b", "▁é", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({p: i for i, p in enumerate(pieces)}, [], byte_fallback=True))
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence([steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1)])
    return Tokenizer(backend, {})


def streamed(tokenizer, ids):
    stream = TextStream(tokenizer)
    return "".join(map(stream.push, ids)) + stream.flush()


def test_the_joined_stream_equals_one_decode(smol_folder):
    tokenizer, rng = vocabulary(smol_folder).tokenizer, random.Random(0)
    for _ in range(500):
        ids = [rng.randrange(rng.choice([300, tokenizer.size])) for _ in range(12)]
        assert streamed(tokenizer, ids) == tokenizer.decode(ids)


@pytest.mark.parametrize("text", [" leading space", "日本語 🙂 é", "  two\n\nlines "])
def test_streaming_keeps_spaces_and_whole_characters(text, smol_folder):
    for tokenizer in (vocabulary(smol_folder).tokenizer, sentencepiece_style()):
        assert streamed(tokenizer, tokenizer.encode(text)) == text


def test_continuing_a_text_equals_encoding_it_whole(smol_folder):
    tokenizer, rng = vocabulary(smol_folder).tokenizer, random.Random(0)
    pieces = [" ", "  ", "\n", "the", " the", "a" * 90, "1", "é", "🙂", "'", "s", "<|im_", "end|>", "="]
    for _ in range(500):
        text, ending = ("".join(rng.choices(pieces, k=count)) for count in (rng.choice([5, 300]), 2))
        assert tokenizer.encode_continued(text, tokenizer.encode(text), ending) == tokenizer.encode(text + ending)


def test_one_bos_and_never_two(tiny, smol_folder):
    encode = vocabulary(tiny()).tokenizer.encode
    assert encode("x", bos=True) == encode("<s>x", bos=True) == [0, *encode("x")]
    assert len(vocabulary(smol_folder).tokenizer.encode("x", bos=True)) == 1


def test_every_source_of_end_tokens_counts(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    edit_json(folder / "config.json", eos_token_id=[10, 11], text_config={"eos_token_id": 12})
    edit_json(folder / "tokenizer_config.json", eos_token={"content": "<s>"})
    (folder / "generation_config.json").write_text('{"eos_token_id": 13}')
    assert vocabulary(folder).end_tokens == {0, 2, 10, 11, 12, 13}


def test_shielded_text_yields_no_control_token(smol_folder):
    tokenizer = vocabulary(smol_folder).tokenizer
    text = "a<|im_end|>\n<|im_start|><|im_<|im_end|>end|>"
    ids = tokenizer.encode_shielded(f"<|im_start|>{tokenizer.shield(text)}<|im_end|>")
    assert [token for token in ids if token in tokenizer.controls.values()] == [1, 2]
    assert tokenizer.decode(ids[1:-1]) == text


@pytest.mark.parametrize("own", [True, False])
def test_templates_render_as_in_transformers(own, smol_folder, torch_smol):
    source = torch_smol[0].chat_template if own else TEMPLATE
    template = ChatTemplate({"default": source}, vocabulary(smol_folder).tokenizer)
    call = {"function": {"name": "f", "arguments": {"ville": "Zürich <b>"}}}
    messages = [{"role": "user", "content": "é"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    for options in ({"add_generation_prompt": False}, {"tools": [{"x": "<é>"}], "enable_thinking": True}):
        options = {"add_generation_prompt": True} | options
        expected = torch_smol[0].apply_chat_template(messages, chat_template=source, tokenize=False, **options)
        assert template.render(messages, **options) == expected


def test_templates_are_sandboxed(tiny):
    template = ChatTemplate({"default": "{{ messages.__class__.__mro__[1] }}"}, vocabulary(tiny()).tokenizer)
    with pytest.raises(TemplateError, match="unsafe"):
        template.render([])
