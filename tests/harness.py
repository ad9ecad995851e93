"""Two ways to drive the product: a Decoder in this process, and a runner over HTTP."""

import json
import time

import httpx

from mlxrunner.assembly import assemble, find_drafts
from mlxrunner.client import Runner
from mlxrunner.generation import Generation
from mlxrunner.media import MediaReader
from mlxrunner.metrics import Metrics
from mlxrunner.models.sources import find_checkpoint
from mlxrunner.models.vocabulary import load_vocabulary
from mlxrunner.request import Completion, Sampling, Text
from mlxrunner.settings import Settings


class Job:
    def __init__(self, request, vocabulary):
        self.events = []
        self.sequence = Generation(request, vocabulary, self.events.append)

    @property
    def tokens(self):
        return self.sequence.tokens[self.sequence.prompt_length :]

    @property
    def text(self):
        return "".join(event.text for event in self.events if isinstance(event, Text))

    @property
    def logprobs(self):
        return [event.logprob.value for event in self.events if isinstance(event, Text) and event.logprob]

    @property
    def done(self):
        return self.events[-1]


class Local:
    """Drafting is off unless asked for, and no token ends a turn unless `ends` says so."""

    def __init__(self, folder, *, ends=False, **settings):
        settings = Settings(**{"no_drafting": "draft" not in settings, "threads": 2} | settings)
        checkpoint = find_checkpoint(str(folder), download=False)
        vocabulary = load_vocabulary(checkpoint)
        self.vocabulary = vocabulary if ends else type(vocabulary)(vocabulary.tokenizer, None, frozenset())
        drafts = find_drafts(checkpoint, vocabulary.tokenizer, settings, download=False)
        self.decoder = assemble(checkpoint, drafts, MediaReader(checkpoint), settings, Metrics())

    def add(self, prompt, count=12, *, stops=(), top=None, guides=(), **sampling):
        job = Job(Completion(prompt, count, Sampling(**sampling), stops, top, guides), self.vocabulary)
        self.decoder.add(job.sequence)
        return job

    def step(self, count=1):
        for _ in range(count):
            self.decoder.step()

    def finish(self):
        for _ in range(20_000):
            if not self.decoder.busy:
                return
            self.decoder.step()
        raise AssertionError("the decoder does not finish")

    def run(self, *args, **options):
        job = self.add(*args, **options)
        self.finish()
        return job

    def cold(self, *args, **options):
        self.decoder.reset()
        return self.run(*args, **options)


class Server:
    def __init__(self, model, **settings):
        self.runner = Runner.spawn(model, **settings)
        self.url = self.runner.url
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()
        self.runner.close()

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def lines(self, **body):
        response = self.http.post("/completion", json=body)
        assert response.status_code == 200, response.text
        return [json.loads(line) for line in response.content.splitlines()]

    def complete(self, prompt, **options):
        """The text and the last line."""
        lines = self.lines(prompt=prompt, **options)
        assert lines[-1].get("done"), lines[-1]
        return "".join(line["content"] for line in lines), lines[-1]

    def metric(self, name):
        lines = self.http.get("/metrics").text.splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"mlxrunner_{name} "))


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition did not come true"
        time.sleep(0.01)


def chatml(question):
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
