"""Reading a metric's last value from a log."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.core.clients.shared import run_sync
from mlfleet.testjobs.judge import metrics
from mlfleet.testjobs.judge.metrics.by_name import NameSearch
from mlfleet.testjobs.judge.metrics.by_regex import BoundedRegex, RegexSearch
from mlfleet.testjobs.judge.metrics.printed import LogEntry
from mlfleet.testjobs.matrix.fields import Threshold

#: The log names the metric, and its last value cannot be trusted.
SPOILED = "spoiled"


def outcome(found):
    return found and (SPOILED if found.problem else found.value)


def last(log, name="loss", regex=None, others=()):
    search = RegexSearch(name, BoundedRegex(regex, 60)) if regex else NameSearch(name, others)
    search.read([LogEntry(0, line) for line in log.split("\n")])
    return outcome(search.result())


async def pages(*texts, read=None, start=0):
    for place, text in reversed(list(enumerate(texts, start))):
        if read is not None:
            read.append(text)
        yield [LogEntry(place, text)]


@pytest.mark.parametrize(
    ("log", "name", "value"),
    [
        ("loss=0.5 x", "loss", 0.5),
        ("a loss: -1.5e-3.", "loss", -0.0015),
        ("loss = 3", "loss", 3),
        ("epoch 3\tloss=0.25", "loss", 0.25),
        ("INFO:root:loss=0.25", "loss", 0.25),
        ("[1,mpirank:0,algo-1]<stdout>:loss=0.25", "loss", 0.25),
        # PyTorch's tutorials and examples
        ("loss: 0.300000  [   64/60000]\n Accuracy: 44.8%, Avg loss: 2.160000 ", "loss", 0.3),
        ("loss: 0.300000  [   64/60000]\n Accuracy: 44.8%, Avg loss: 2.160000 ", "accuracy", 44.8),
        ("Train Epoch: 1 [0/60000 (0%)]\tLoss: 2.305\nTest set: Average loss: 0.05", "loss", 2.305),
        ("Test set: Average loss: 0.05, Accuracy: 9833/10000 (98%)", "Accuracy", 0.9833),
        ("| epoch 1 | ms/batch 35.1 | loss  5.62 | ppl 275.89", "loss", 5.62),
        ("Loss 1.2000e+00 (1.3000e+00)\tAcc@1  50.00 ( 48.00)", "Acc@1", 50),
        ("loss: tensor(0.2500, device='cuda:0', grad_fn=<NllLossBackward0>)", "loss", 0.25),
        ("{'loss': np.float32(0.25), 'n': 2}", "loss", 0.25),
        ("loss=[0.25]", "loss", 0.25),
        # Lightning
        ("Epoch 0: 100%|██| 10/10 [00:01<00:00, 9.5it/s, v_num=0, loss=0.25, val_loss=0.9]", "loss", 0.25),
        ("│         test_loss         │    0.2512345612049103     │", "test_loss", 0.2512345612049103),
        ("test_acc=0.1\n        test_acc            1", "test_acc", 1),
        # Keras
        ("\x1b[1m2/2\x1b[0m ━━ 1s 2ms/step - loss: 0.9\b\b\b\b\r2/2 - loss: 0.25 - val_loss: 0.4", "loss", 0.25),
        # tqdm
        ("\r 10%|█ | 1/10 [loss=nan]\r100%|██| 10/10 [00:01<00:00, loss=0.2]\x1b[A", "loss", 0.2),
        ("100%|██| 10/10 [tokens=1.2k]", "tokens", 1200),
        # Hugging Face's Trainer
        ("{'loss': 0.25, 'grad_norm': nan, 'epoch': 1.0}\n{'eval_loss': 0.9}\n{'train_loss': 0.7}", "loss", 0.25),
        ("{'loss': '0.25', 'learning_rate': '5e-05'}", "learning_rate", 5e-05),
        ('{"loss":0.25,"step":3}', "loss", 0.25),
        ("***** eval metrics *****\n  eval_loss               =     0.2500", "eval_loss", 0.25),
        ("[9]\ttrain-rmse:0.5\tvalidation-rmse:0.4", "validation-rmse", 0.4),
        ("\x1b[32mloss\x1b[0m=\x1b[1;31m0.25\x1b[0m", "loss", 0.25),
        ("throughput: 12,500 samples/s", "throughput", 12500),
        ("step_time=12.5ms", "step_time", 12.5),
        # Another metric's number
        ("loss=0.25 val/loss=1 val_loss=2 val-loss=3 val.loss=4 loss_scale=5 loss/kl=6 --loss=7", "loss", 0.25),
        ("loss=1 val/loss=0.25", "val/loss", 0.25),
        ("loss: 0.25\nval loss: 0.9\nbest loss: inf\n{'aux head loss': 3}", "loss", 0.25),
        ("step 0: train loss 4.2, val loss 4.3", "val loss", 4.3),
        ("step 0: train loss 4.2, val loss 4.3", "loss", SPOILED),
        ("test accuracy: 0.9", "accuracy", 0.9),
        ("val_loss=1", "loss", None),
        ("loss=0.25\nloss: info follows\ncomputed the loss 3 times", "loss", 0.25),
        # No number, or more than one
        *((f"loss=0.1\nloss: {text}", "loss", SPOILED) for text in ("    nan", "-Infinity", "nan.0", "-nan(ind)")),
        *((f"loss=0.1\nloss={text}", "loss", SPOILED) for text in ("None", "tensor(nan)", "1e999", "1.#INF", "nans")),
        *((f"loss={text}", "loss", SPOILED) for text in ("0,25", "0,250", "1.2.3", "0:00:12", "0x1f", "[0.1, 0.9]")),
        ("loss=0.1\nLoss is NaN", "loss", SPOILED),
    ],
)
def test_what_frameworks_print_needs_no_regex(log, name, value):
    assert last(log, name) == value


def test_a_metric_whose_name_ends_like_anothers_does_not_lend_its_number():
    assert last("time=9\nstep time=1", "time", others=["time", "step time"]) == 9


@pytest.mark.parametrize(
    ("regex", "log", "value"),
    [
        (r"loss=(\d+\.\d{4})", "loss=0.3000\nloss=nan\nsaving", SPOILED),
        (r"loss=(\d+\.\d{4})", "loss=nan\nloss=0.3000\nnorm=inf", 0.3),
        (r"loss=(\d+\.\d{4})", "loss=0.3000 then loss=-inf", SPOILED),
        (r"loss=(\d\.\d{4})", "loss=0.3000\nloss=1e+09", 1e9),
        (r"loss: ([0-9.]+)", "loss: 0.300000\nloss:      nan", SPOILED),
        (r"acc=\d\.\d\d loss=(\d\.\d{4}e-\d\d)", "acc=0.50 loss=3.0000e-01\nacc=nan loss=nan", SPOILED),
        (r"acc=\d\.\d\d loss=(\d\.\d)", "acc=0.50 loss=0.3\nacc=nan loss=0.9", 0.9),
        (r"^val step \d+ loss=([0-9.]+)", "val step 1 loss=0.3\ntrain step 2 loss=nan", 0.3),
        (r"([0-9.]+) samples/s", "got 5.5 samples/s\nnan samples/s", SPOILED),
        (r"^\d+,([0-9.]+),", "1,0.25,0.9\n2,nan,0.9", SPOILED),
        (r"step took ([0-9]+\.[0-9]+) s", "step took 1.5 s\nstep took NaN s", SPOILED),
        (r"loss=(.*?);", "loss=0.1;\nloss=oops;", SPOILED),
        (r"loss=([0-9.]+)", "loss=1.5e+10", 1.5e10),
        (r"loss=([0-9.]+)", "the loss=0.5.", 0.5),
        (r"n=(\d+)", "n=12,500", 12500),
        (r"n=(\d+)", "n=3/10", 3),
        (r"loss=(\S+)", "loss=nan\rloss=0.2", 0.2),
        (r"\[\d+\]#011rmse:([0-9.]+)", "[1]\trmse:0.4", 0.4),
        (r"\[\d+\]\trmse:([0-9.]+)", "[1]\trmse:0.4", 0.4),
        (r"loss=(\d)?x", "loss=x", None),
    ],
)
def test_a_users_regex_gives_the_last_value_in_its_place(regex, log, value):
    assert last(log, regex=regex) == value


FORMATS = st.sampled_from(["", "f", ".4f", ">7f", ">12.3f", "<9.2f", "+.3f", ".3e", ".2E", "g", ",.1f", ",.0f", "_.2f"])
NUMBERS = st.floats(-1e12, 1e12) | st.floats(0, 1)
LINES = st.sampled_from(
    [
        "loss={}",
        "epoch 3\tloss: {}  [  64/600]",
        "{{'val_loss': 7, 'loss': {}, 'epoch': 1.0}}",
        "\r 50%|█ | 5/10 [00:01<00:01, loss={}, val/loss=7]",
        "2/2 - accuracy: 0.7 - \x1b[1mloss\x1b[0m: {} - val_loss: 7",
        "loss = tensor({}, grad_fn=<Mean>)",
    ]
)


@given(LINES, FORMATS, NUMBERS | st.just(math.nan), NUMBERS)
def test_the_last_number_is_read_whole_in_any_format(line, spec, earlier, value):
    text = format(value, spec)
    assert last(f"{line.format(format(earlier, spec))}\n{line.format(text)}\ndone") == float(text.replace(",", ""))


@given(LINES, FORMATS, NUMBERS, st.sampled_from([math.nan, math.inf, -math.inf]))
def test_a_good_number_never_stands_in_for_a_later_nan(line, spec, good, bad):
    log = f"{line.format(format(good, spec))}\n{line.format(format(bad, spec))}"
    assert last(log) == SPOILED


@given(st.integers(1, 8), st.integers(0, 14), st.floats(0, 9), st.sampled_from([math.nan, math.inf, -math.inf, -1, 25]))
def test_a_regex_that_fits_only_good_values_still_sees_the_last(decimals, width, good, later):
    first, second = (f"step 1 loss:{value:{width}.{decimals}f} lr=0.1" for value in (good, later))
    padding = " " * max(width - decimals - 2, 0)
    found = last(f"{first}\n{second}", regex=rf"loss:{padding}(\d\.\d{{{decimals}}}) lr")
    assert found == (later if math.isfinite(later) else SPOILED)


def test_a_regex_that_would_never_end_is_stopped():
    thresholds = {"loss": Threshold(regex=r"(?:\w|\w\w)*(\w)\1=\d"), "acc": Threshold()}
    log = pages("acc=1", "ab" * 200 + "=1")
    found = run_sync(metrics.read_logs([log], thresholds, seconds=0.2)).metrics
    assert "too slow" in found["loss"].problem
    assert found["acc"].value == 1


@pytest.mark.parametrize("regex", [None, r"loss=(\d\.\d)"])
@pytest.mark.parametrize(("other", "value"), [("loss=nan", SPOILED), ("loss=0.2", 0.1), ("idle", 0.1)])
def test_the_latest_value_counts_unless_any_instance_ends_in_nan(regex, other, value):
    logs = [pages(other), pages("loss=0.9", "loss=0.1", start=5)]
    assert outcome(run_sync(metrics.read_logs(logs, {"loss": Threshold(regex=regex)})).metrics["loss"]) == value


def test_a_log_is_read_back_only_as_far_as_needed(monkeypatch):
    read, texts = [], ["loss=9", "acc=1", "noise", "10%\r100% loss=2"]
    found = run_sync(metrics.read_logs([pages(*texts, read=read)], dict.fromkeys(["loss", "acc"], Threshold())))
    assert (found.metrics["acc"].value, found.tail, len(read)) == (1, ["acc=1", "noise", "100% loss=2"], 3)
    monkeypatch.setattr(metrics, "MAX_LOG_CHARACTERS", 20)
    assert run_sync(metrics.read_logs([pages(*texts)], {"acc": Threshold()})).metrics == {}


@pytest.mark.parametrize("regex", [None, r"loss=(\d\.\d+)"])
@pytest.mark.parametrize("tag", ["[1,mpirank:{},algo-1]<stdout>:", "[1,{}]<stdout>:", "[rank{}]: "])
@pytest.mark.parametrize(("ending", "value"), [("nan", SPOILED), ("0.3", 0.2)])
async def test_ranks_that_share_a_log_each_have_a_last_value(tag, regex, ending, value):
    async def log():
        lines = [(1, "0.5"), (0, "0.5"), (1, ending), (0, "0.2")]
        yield [LogEntry(1, f"{tag.format(rank)}loss={text}") for rank, text in lines]

    reading = await metrics.read_logs([log()], {"loss": Threshold(max=1, regex=regex)})
    assert outcome(reading.metrics["loss"]) == value
