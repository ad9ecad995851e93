"""lm-eval scores a task through /v1/completions as it does with its own Hugging Face backend."""

import pytest

CASES = [
    {"question": "The capital of France is", "choices": ["Paris", "a small dog", "Berlin"], "label": 0},
    {"question": "Water freezes when it is", "choices": ["very hot", "cold enough"], "label": 1},
    {"question": "One, two, three,", "choices": ["seven", "four", "élan"], "label": 1},
]


def test_local_completions(smol, smol_folder):
    import datasets
    import lm_eval
    from lm_eval.tasks import TaskManager

    task = {
        **{"task": "small", "test_split": "test", "output_type": "multiple_choice"},
        **{"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": "label"},
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(CASES)),
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }

    def responses(backend, **arguments):
        options = {"task_manager": TaskManager(include_defaults=False), "device": "cpu", "bootstrap_iters": 0}
        results = lm_eval.simple_evaluate(backend, arguments, [dict(task)], **options)
        return [response for sample in results["samples"]["small"] for response in sample["filtered_resps"]]

    ours = responses("local-completions", model=str(smol_folder), base_url=smol.url + "/v1/completions")
    theirs = responses("hf", pretrained=str(smol_folder), dtype="float32")
    assert len(ours) == 8
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=0.1)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]
