import logging
import math

import pytest
import torch
import transformers

from evenbatch.compat import haystack as hs
from evenbatch.tasks import qa
from evenbatch.training import evaluate

from support.synthetic_qa import encoder, squad


@pytest.fixture
def parts(tmp_path):
    hs.set_all_seeds(42)
    device, _ = hs.initialize_device_settings(use_cuda=False)
    folder = encoder(tmp_path / "encoder")
    files = {
        f"{part}_filename": squad(tmp_path / part, count, count).name
        for part, count in (("train", 200), ("dev", 20), ("test", 24))
    }
    processor = hs.SquadProcessor(hs.Tokenizer.load(folder), 13, tmp_path, doc_stride=3, max_query_length=1, **files)
    model = hs.AdaptiveModel(hs.LanguageModel.load(folder), [hs.QuestionAnsweringHead()], 0.1, ["per_token"], device)
    return model, hs.DataSilo(processor, batch_size=8, max_processes=1), device


def test_the_model_learns_is_evaluated_and_saves_and_loads(parts, tmp_path, caplog):
    model, silo, device = parts
    batches = len(silo.loaders["train"])
    model, optimizer, schedule = hs.initialize_optimizer(model, batches, 6, device, 0.01)
    trainer = hs.Trainer(model, optimizer, silo, 6, 0, device, lr_schedule=schedule, evaluate_every=50)
    with caplog.at_level(logging.INFO, "evenbatch"):
        assert trainer.train() is model
    assert (schedule.last_epoch, schedule.get_last_lr()) == (6 * batches, [0])
    assert caplog.text.count("validation") == math.ceil(6 * batches / 50)
    assert trainer.dev_result["f1"] == trainer.test_result["f1"] == 100

    model.save(tmp_path / "saved")
    silo.processor.save(tmp_path / "saved")
    inputs = next(iter(silo.get_data_loader("dev")))
    torch.testing.assert_close(
        hs.AdaptiveModel.load(tmp_path / "saved", device).eval()(**inputs), model.eval()(**inputs)
    )
    task = qa.AnswerTask(qa.read_questions(tmp_path / "test"), *qa.load(tmp_path / "saved"), silo.processor._windowing)
    assert evaluate(task, 100) == trainer.test_result


def test_doc_stride_is_the_step_between_windows_and_held_out_questions_have_none(parts, tmp_path):
    train, dev, test = (
        [one.context for one in qa.read_questions(tmp_path / name)] for name in ("train", "dev", "test")
    )
    words = [len(context.split()) for context in train if context not in dev + test]
    assert len(words) < len(train)
    windows = sum(
        1 + math.ceil(max(count - 9, 0) / 3) for count in words
    )  # 13, less 3 special tokens and the question's 1
    assert (parts[1].n_samples("train"), len(parts[1].loaders["train"])) == (windows, math.ceil(windows / 8))


def test_the_callers_optimiser_and_schedule_are_the_ones_that_run(parts):
    model, silo, device = parts
    options = (
        {"name": "SGD", "momentum": 0.5, "weight_decay": 0.1, "no_decay": ["bias"]},
        {"name": "StepLR", "step_size": 1, "gamma": 0.5},
    )
    model, optimizer, schedule = hs.initialize_optimizer(model, 1, 1, device, 0.1, *options)
    hs.Trainer(model, optimizer, silo, 1, 0, device, schedule, evaluate_every=0, grad_acc_steps=4).train()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.1 * 0.5 ** math.ceil(len(silo.loaders["train"]) / 4))
    assert [group["weight_decay"] for group in optimizer.param_groups] == [0.1, 0]
    assert optimizer.state[model.prediction_heads[0].weight]["momentum_buffer"].any()


def test_an_unsupported_argument_is_refused_by_name(parts):
    model, silo, device = parts
    calls = {
        "use_fast": lambda: hs.Tokenizer.load("name", use_fast=False),
        "dev_split": lambda: hs.SquadProcessor(None, 384, ".", dev_split=-0.1),
        "caching": lambda: hs.DataSilo(silo.processor, 2, caching=True),
        "no_ans_boost": lambda: hs.QuestionAnsweringHead(no_ans_boost=-100),
        "lm_output_types": lambda: hs.AdaptiveModel(
            model.language_model, model.prediction_heads, 0, "per_sequence", device
        ),
        "use_amp": lambda: hs.initialize_optimizer(model, 1, 1, device, 0.1, use_amp="half"),
        "correct_bias": lambda: hs.initialize_optimizer(
            model, 1, 1, device, 0.1, {"name": "AdamW", "correct_bias": False}
        ),
        "early_stopping": lambda: hs.Trainer(
            model, None, silo, 1, 0, device, None, 0, early_stopping=hs.EarlyStopping()
        ),
        "metric": lambda: hs.EarlyStopping(metric="F1"),
        "task_type": lambda: hs.AdaptiveModel.convert_from_transformers("name", device, task_type="embeddings"),
        "proxies": lambda: hs.FARMReader("name", proxies={"a": "b"}),
    }
    for name, call in calls.items():
        with pytest.raises(ValueError, match=name):
            call()


def test_dev_split_holds_out_whole_contexts(tmp_path):
    rows = [f"what?,{'one ' * (number % 10)}red,red" for number in range(40)]
    (tmp_path / "all").write_text("\n".join(["question,context,answer", *rows]))
    files = {"train_filename": "all", "dev_filename": None}
    tokenizer = hs.Tokenizer.load(encoder(tmp_path / "encoder"))
    silo = hs.DataSilo(hs.SquadProcessor(tokenizer, 128, tmp_path, dev_split=0.25, **files), 40)
    train, dev = (set(next(iter(silo.loaders[part]))["attention_mask"].sum(1).tolist()) for part in ("train", "dev"))
    assert (silo.n_samples("train"), silo.n_samples("dev"), train & dev) == (28, 12, set())
    with pytest.raises(ValueError, match="leaves none to train on"):
        hs.DataSilo(hs.SquadProcessor(tokenizer, 128, tmp_path, dev_split=0.95, **files), 40)


def test_early_stopping_ends_the_training_with_the_best_model(parts, tmp_path):
    model, silo, device = parts
    values, seen = iter([9, 1, 3, 3.0005, 2, 99]), []

    def metric(results):
        seen.append((results[0]["loss"], model.prediction_heads[0].weight.detach().clone()))
        return next(values)

    stopping = hs.EarlyStopping(metric=metric, mode="max", patience=1, min_evals=1, save_dir=tmp_path / "best")
    model, optimizer, schedule = hs.initialize_optimizer(model, 30, 5, device, 0.01, use_amp="O1")
    trainer = hs.Trainer(model, optimizer, silo, 5, 0, device, schedule, 4, early_stopping=stopping, use_amp=True)
    trainer.train()
    assert (trainer.global_step, schedule.last_epoch, len(seen)) == (20, 20, 5)
    assert torch.equal(model.prediction_heads[0].weight, seen[2][1]) and not torch.equal(seen[2][1], seen[4][1])
    dev = qa.read_questions(tmp_path / "dev")
    task = qa.QuestionTask(dev, *qa.load(tmp_path / "best"), silo.processor._windowing, answerless=None)
    assert seen[2][0] == pytest.approx(evaluate(task, 100)["loss"], rel=1e-4)


def test_a_model_goes_from_transformers_and_back_unchanged(parts, tmp_path):
    processor, (plain, _) = parts[1].processor, qa.load(tmp_path / "encoder")
    plain.save_pretrained(tmp_path / "before")
    model = hs.AdaptiveModel.convert_from_transformers(tmp_path / "before", "cpu", task_type="question_answering")
    model.connect_heads_with_processor(processor.tasks, require_labels=True)
    assert model.prediction_heads[0].label_list == ["start_token", "end_token"]
    model.convert_to_transformers()[0].save_pretrained(tmp_path / "after")
    again = transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "after")
    inputs = processor.tokenizer("what?", "one red two", return_tensors="pt")
    torch.testing.assert_close(again(**inputs).end_logits, plain(**inputs).end_logits)
    torch.testing.assert_close(model.eval()(**inputs)[0][..., 1], plain(**inputs).end_logits)


def test_use_amp_sets_the_loops_precision(parts):
    model, silo, device = parts
    for use_amp, precision in {None: "auto", True: "auto", "O2": "auto", False: "fp32", "O0": "fp32"}.items():
        assert hs.Trainer(model, None, silo, 1, 0, device, use_amp=use_amp)._settings.precision == precision
