"""Finding a metric in a log, by its name or by a regex."""

import math
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mlfleet.testjobs.judge.metrics import MetricReader, by_regex
from mlfleet.testjobs.matrix.fields import Threshold
from tests.testjobs.reading import SPOILED, measure, outcome

TF_NAN = "<tf.Tensor: shape=(), dtype=float32, numpy=nan>"


def last(log, name="loss", **keys):
    return outcome(measure(log, name, **keys))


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
        ("Loss 1.2000e+00 (1.3000e+00)\tAcc@1  50.00 ( 48.00)\n * Acc@1 48.125", "Acc@1", 48.125),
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
        ("took: 59 s\ntook: 1min 3s\ntook: 1h 2min 3.5s", "took", 3723.5),
        ("loss=0.25 min 0.1 max 0.3\nloss=0.5 h: 4\nloss=0.75 on 8 GPUs", "loss", 0.75),
        ("\u0130stanbul loss=0.25", "loss", 0.25),
        ("loss=0.25\nUserWarning: slow\n  print(f'step {step} {loss:.4f} {2 * loss:8.3e}')", "loss", 0.25),
        # The same metric in other words
        ("step 1 loss=0.9\nfinal loss=0.25", "loss", 0.25),
        ("step 1 took 12 ms loss=0.9\nINFO loss=0.5\ndone with loss=0.25", "loss", 0.25),
        ("Training with lr=0.1\nstep 1 lr=0.05\nstep 2 lr=0.025", "lr", 0.025),
        ("Loss: 0.9\nloss 0.8\nloss=0.25", "loss", 0.25),
        ("loss: 0.25 | sop loss: 0.7", "loss", 0.25),
        ("lm loss: 0.9\nlm loss: 0.25", "loss", 0.25),
        ("Output rate (tok/s): 400.0\nPeak output rate (tok/s): 900.0", "output rate (tok/s)", 400),
        ("Eval [39/40] Acc@1: 87.500 (61.200)\n * Acc@1 61.250", "Acc@1", 61.25),
        ("Epoch 1 acc: 9.5% (8.0%)\nTest [3/4] acc: 87.5% (61.2%)\n* acc 61.25%", "acc", 61.25),
        # Another metric's number
        ("loss=0.25 val/loss=1 val_loss=2 val-loss=3 val.loss=4 loss_scale=5 loss/kl=6 --loss=7", "loss", 0.25),
        ("loss=1 val/loss=0.25", "val/loss", 0.25),
        ("loss: 0.25\nval loss: 0.9\nbest loss: inf\n{'aux head loss': 3}", "loss", 0.25),
        ("step 0: train loss 4.2, val loss 4.3", "val loss", 4.3),
        ("step 0: train loss 4.2, val loss 4.3", "loss", SPOILED),
        ("test accuracy: 0.9", "accuracy", 0.9),
        ("val_loss=1", "loss", None),
        ("f1=0.25\nf2=0.75", "f1", 0.25),
        ("loss=0.25\nloss: info follows\ncomputed the loss 3 times", "loss", 0.25),
        # No number, or more than one
        *((f"loss=0.1\nloss: {text}", "loss", SPOILED) for text in ("    nan", "-Infinity", "nan.0", "-nan(ind)")),
        *((f"loss=0.1\nloss={text}", "loss", SPOILED) for text in ("None", "tensor(nan)", "1e999", "1.#INF", "nans")),
        *((f"loss={text}", "loss", SPOILED) for text in ("0,25", "0,250", "1.2.3", "0:00:12", "0x1f", "[0.1, 0.9]")),
        ("loss=0.1\nLoss is NaN", "loss", SPOILED),
        *((f"step 9 loss: 0.1\nstep 10 loss:{text}", "loss", SPOILED) for text in ("", " --", " oops", "  acc: 0.5")),
        *((f"step 9 loss: 0.1\nfinal loss: {text}", "loss", SPOILED) for text in ("", TF_NAN, "Tensor(n=1, [9.5])")),
        (f"loss: 0.1\nloss: {TF_NAN}\nloss: 0.1", "loss", SPOILED),
        ("loss: 0.1\nloss: info\nloss: 0.25", "loss", 0.25),
        ("loss: Focal(gamma=2.0)\nloss:\nloss: 0.25\nper-class loss:\nconfig: {'loss': 'mse'}", "loss", 0.25),
        ("loss = 0.25\nUserWarning: slow\n  loss = criterion(output, target)", "loss", 0.25),
        # A number that goes on
        *((f"n: {text}", "n", SPOILED) for text in ("12 500", "1 250 000.5 it/s", "2^10", "2**10", "10³", "1.5D+03")),
        *((f"n: {text}", "n", 1500) for text in ("1.5 x 10^3", "1.5*10**3", "1.5\u00d710³", "1\u00a0500")),
        *((f"n: 12 {text}", "n", 12) for text in ("100%|██|", "500/900", "2026-01-05", "x 10 runs")),
        ("n: 15 x 10^-1 s\nn: 25\u00b710\u207b¹ s", "n", 2.5),
        ("lr=1e-5 100 steps left", "lr", 1e-5),
        ("correct: 98 (98.0%)", "correct", 98),
    ],
)
def test_what_frameworks_print_needs_no_regex(log, name, value):
    assert last(log, name) == value


def test_a_metric_whose_name_ends_like_anothers_does_not_lend_its_number():
    assert last("time=9\nstep time=1", "time", others=["time", "step time"]) == 9
    assert last("pass 2 time=9\npass 1 time=1", "time", others=["pass 1 time"]) == 9


@pytest.mark.parametrize(
    ("regex", "log", "value"),
    [
        (r"loss=(\d+\.\d{4})", "loss=0.3000\nloss=nan\nsaving", SPOILED),
        (r"loss=(\d+\.\d{4})", "loss=nan\nloss=0.3000\nnorm=inf", 0.3),
        (r"loss=(\d+\.\d{4})", "loss=0.3000 then loss=-inf", SPOILED),
        (r"loss=(\d\.\d{4})", "loss=0.3000\nloss=1e+09", 1e9),
        (r"loss: ([0-9.]+)", "loss: 0.300000\nloss:      nan", SPOILED),
        (r"acc=\d\.\d\d loss=(\d\.\d{4}e-\d\d)", "acc=0.50 loss=3.0000e-01\nacc=nan loss=nan", SPOILED),
        (r"head1 loss=([0-9.]+)", "head1 loss=0.3\nhead0 loss=nan\nhead1 loss=nan", SPOILED),
        (r"ids 0-9 loss=([0-9.]+)", "ids 0-9 loss=0.3\nids 1-9 loss=0.9", 0.3),
        (r"(?P<v>\d) is (?P=v)", "3 is 3\n4 is 5", 3),
        (r"head[1-3] loss=([0-9.]+)", "head2 loss=0.3\nhead4 loss=-1.0\nhead2 loss=-2.0", -2),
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
        (r"loss=([0-9.]+)", "loss=1.5 x 10^3", 1500),
        (r"loss: ([0-9.]+)", f"loss: 0.1\nloss: {TF_NAN}", SPOILED),
        (r"^loss: ([0-9.]+)", f"loss: 0.1\nval loss: {TF_NAN}\nloss: oops", 0.1),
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


@pytest.mark.parametrize(
    ("log", "name", "values"),
    [
        ("lm loss: 9.5 | sop loss: 0.7", "loss", [9.5, 0.7]),
        ("bbox AP: 0.4\nsegm AP: 0.3", "AP", [0.4, 0.3]),
        ("P50 latency: 5\nP99 latency: 90", "latency", [5, 90]),
        ("top-1 acc=0.7 top-5 acc=0.9", "acc", [0.7, 0.9]),
        ("[train] loss=0.2\n[val] loss=0.9", "loss", [0.2, 0.9]),
        ("step 1 loss=9.5\nreward model loss=0.7", "loss", [9.5, 0.7]),
        ("Train [9/10] loss: 0.2\nEval [3/4] loss: 0.9", "loss", [0.2, 0.9]),
        ("{'mode': 'eval', 'loss': 0.9}\n{'mode': 'train', 'loss': 0.2}", "loss", [0.9, 0.2]),
        ("Epoch 1 step 5 acc=0.99\nTest: batch 5 acc=0.6", "acc", [0.99, 0.6]),
        ("batch 39/40 Acc@1: 87.5\n * Acc@1 61.25", "Acc@1", [87.5, 61.25]),
        ("Eval [39/40] Acc@1: 87.500 (61.200)", "Acc@1", [87.5, 61.2]),
        ("Loss 1.2000e+00 (1.3000e+00)", "Loss", [1.2, 1.3]),
        ("Acc@1: 87.5 (avg=61.2)", "Acc@1", [87.5, 61.2]),
        ("Acc@1: 100 (61.2)", "Acc@1", [100, 61.2]),
        ("Acc@1 100 (61.2)", "Acc@1", [100, 61.2]),
        ("Acc@1: 87.5 [61.2]", "Acc@1", [87.5, 61.2]),
        ("time: 0.1s (0.9s)", "time", [0.1, 0.9]),
        ("error: 0.9 -> 0.3", "error", [0.9, 0.3]),
        ("INFO Validation set, BLEU 33.4\nINFO Dev set, BLEU 33.8", "BLEU", [33.4, 33.8]),
        ("INFO test run, acc=0.5\nINFO step 9 acc=0.9", "acc", [0.5, 0.9]),
        ("acc=0.5 split=val\nacc=0.9 split=train", "acc", [0.5, 0.9]),
        ("acc: 0.5 on the test set\nacc: 0.9 (train)", "acc", [0.5, 0.9]),
    ],
)
def test_two_candidates_fail_and_the_reason_has_a_way_to_write_each(log, name, values):
    problem = measure(log, name).problem
    assert problem.startswith(f"{name} is ambiguous")
    assert all(line.strip() in problem for line in log.split("\n"))
    fixes = re.findall(r"(regex:|the name) '([^']+)'", problem)
    assert [last(log, name, regex=fix) if kind == "regex:" else last(log, fix) for kind, fix in fixes] == values


@pytest.mark.parametrize("log", ["loss=0.25\nLoss: 0.9", "loss=0.25\nkl loss=0.9", "loss: 0.25 (0.9)"])
def test_a_looser_spelling_is_passed_over_only_where_it_cannot_change_the_verdict(log):
    assert [last(log, max=1), last(log, max=0.5), last(log, max=1, better="lower")] == [0.25, SPOILED, SPOILED]


def test_a_name_that_one_line_has_twice_is_ambiguous():
    assert "two numbers" in measure("class 0 acc: 0.5, class 1 acc: 0.9", "acc", min=0.8).problem


@pytest.mark.parametrize("printed", ["45 / 100", "45/ 100", "45 out of 100"])
def test_a_count_with_its_total_passes_only_if_both_readings_do(printed):
    assert [last(f"acc: {printed}", "acc", min=least) for least in (0.4, 0.9)] == [45, SPOILED]


def steps(line, numbers):
    return "".join(line.format(number) + "\n" for number in numbers)


HEALTHY = "iteration {}/ 500 | lm loss: 2.5 | loss scale: 1.0 | grad norm: 1.5 | number of nan iterations: 0 |"
DROPPED = "iteration {}/ 500 | loss scale: 1.0 | grad norm: nan | number of nan iterations: 1 |"


@pytest.mark.parametrize(
    "log",
    [
        steps(HEALTHY, [1]) + steps(DROPPED, range(2, 500)),
        steps(HEALTHY, range(499)) + steps(DROPPED, [499]) + "saving\ndone",
        "setting up\n" * 2000 + steps(HEALTHY, [1]) + steps(DROPPED.replace(": nan", ": 0.0"), range(2, 900)),
        "lm loss: 2.5\n" + "grad norm: nan\n" * 498,
        "lm loss: 2.5 | grad norm: 1.0\n" + "grad norm: 0.0\n" * 498,
        steps("step {0} lm loss=2.5\nstep {0} lr=0.1", range(20)) + steps("step {} lr=0.1", range(20, 40)),
        steps("step {} lm loss=2.5", range(20)) + steps("step {} skipped", range(20, 40)),
        steps("{{'lm loss': 2.5, 'lr': 0.1, 'epoch': 0.{}}}", range(5)) + "{'lr': 0.1, 'epoch': 1.0}\n" * 5,
        steps(HEALTHY, [1]) + steps(DROPPED, range(2, 500)) + "saving a shard\n" * 6000,
        steps("step {}\nlm loss: 2.5", range(5)) + steps("step {}", range(5, 900)),
        steps("step {} lm loss: 2.5 best: 1.0", range(5)) + steps("step {} best: 1.0", range(5, 50)),
        "lm loss: 2.5\nlr: 0.1\n" * 5 + "lr: 0.1\n" * 20 + "done",
        "lr: 0.1\nlm loss: 2.5\n" * 5 + "lr: 0.1\nupdate skipped\n" * 20,
    ],
    ids=range(13),
)
def test_a_metric_that_stopped_being_printed_fails(log):
    problem = measure(log, "lm loss", max=3).problem
    assert re.match("lm loss stopped being printed: it was last in .*2.5.*went on to", problem)


def test_a_regex_stops_only_where_a_nan_took_its_place():
    start, regex = steps(HEALTHY, [1]), r"lm loss: (\S+)"
    assert "grad norm: nan" in measure(start + steps(DROPPED, range(2, 9)), regex=regex).problem
    assert last(start + steps(DROPPED.replace(": nan", ": 0.0"), range(2, 9)), regex=regex) == 2.5


@pytest.mark.parametrize(
    "log",
    [
        "x=7\n" + steps("step {} loss=0.5", range(900)),
        "step 0 x=7\n" + steps("step {} loss=0.5", range(900)),
        "x=7\n" + steps("step {0} norm=1.0\nstep {0} norm=2.0\nstep {0} norm=inf", range(50)),
        "".join(f"step {step} loss=0.5{' x=7' * (step % 100 == 0)}\n" for step in range(399)),
        "".join(f"step {step} loss=0.5{' x=7' * (step == 100)}\n" for step in range(150)),
        steps("epoch {0} loss=0.5\nepoch {0} new best: x=7", range(5)) + steps("epoch {} loss=0.5", range(5, 50)),
        steps("step {} x=7 lr=0.1", range(50)) + steps("eval step {} acc=0.5", range(500)),
        steps("step {} x=7", range(50)) + steps("step {} acc=0.5", range(20)) + "step 50 saved",
        steps("epoch {0} x=7 acc=0.5\nepoch {0} val=1.0 acc=nan", range(5)),
        steps("{}0%|##| 1/10 [00:01<00:00, 9it/s, x=7]", range(9)) + steps("{}0%|##| 1/10 [00:01, 9it/s]", range(9)),
        "".join(f"step {step} val=nan\n" + "x=7\n" * (step % 100 == 0) for step in range(399)),
        steps("step {}\nx=7", range(50)) + steps("step {}", range(20)),
        "x=7\ntime: 0.1\n" * 5 + "Evaluating\n" + "time: 0.1\n" * 20,
        "x=7\ntime: 0.1\n" * 5 + "acc: 0.5\ntime: 0.1\n" * 20,
        ("x=7\n" + "time: 0.1\n" * 10) * 5,
    ],
    ids=range(15),
)
def test_a_metric_that_is_printed_rarely_or_in_one_phase_has_not_stopped(log):
    assert last(log, "x") == 7


@pytest.mark.parametrize(
    ("log", "name", "hint"),
    [
        ("lr: 0.1 | reduced_train_loss: 11.0", "loss", "did you mean 'reduced_train_loss'?"),
        ("step: 3 | train_step_timing in s: 46.8", "train_step_timing", "did you mean 'train_step_timing in s'?"),
        ("[9]\ttrain-auc:0.9\ttest-auc:0.84", "auc", "did you mean 'test-auc' or 'train-auc'?"),
        ("Mean TTFT (ms):    12.5", "mean ttft", "did you mean 'Mean TTFT (ms)'?"),
        ("accuracy=0.9\n" + "noise\n" * 9000, "acuracy", "did you mean 'accuracy'?"),
        ("lr=0.1 f1=0.5", "throughput", "the log has 'lr', 'f1'"),
        ("# size algbw busbw\n8 1.0 2.0", "busbw", "'# size algbw busbw' has the name, but no number after it"),
    ],
    ids=range(7),
)
def test_a_name_that_is_not_found_gets_the_nearest_that_were(log, name, hint):
    measured = measure(log, name)
    assert not measured.found
    assert measured.problem.startswith(f"the job reported no number for {name}; {hint}")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("other", "value"), [("step 9 loss=12.5000\ndone", 12.5), ("settings: loss=7", 0.3)])
def test_a_rank_none_of_whose_values_fits_the_regex_still_counts(order, other, value):
    assert last(["step 10 loss=0.3000", other][::order], regex=r"loss=(\d\.\d{4})", max=1) == value


def test_a_long_line_is_not_taken_apart_again_for_each_line_after_it(monkeypatch):
    looks, label = [], by_regex._label
    monkeypatch.setattr(by_regex, "_label", lambda *place: looks.append(place) or label(*place))
    assert last("a=1 " * 500 + "loss=0.3\n" + steps("loss scale {}", "abcdef"), regex=r"loss=([0-9.]+)") == 0.3
    assert 500 < len(looks) < 1000


def test_a_regex_that_would_never_end_is_stopped():
    reader = MetricReader({"loss": Threshold(regex=r"(?:\w|\w\w)*(\w)\1=\d"), "acc": Threshold()}, seconds=0.2)
    reader.read("rank 0", ["acc=1", "ab" * 200 + "=1"])
    found = reader.measurements()
    assert "too slow" in found["loss"].problem
    assert found["acc"].value == 1


@pytest.mark.parametrize("regex", [None, r"error=(\d\.\d)"])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize(
    "tag",
    [
        None,
        "[1,mpirank:{},algo-1]<stdout>:",
        "[1,{}]<stdout>:",
        "[rank{}]: ",
        "Rank {}: ",
        "[INFO] [rank {}] ",
        "02:00:01 rank {}/2 ",
        "[default{}]:",
        "[GPU{}] ",
        "\x1b[32m[GPU{}]\x1b[0m ",
        "\rRank {} ",
    ],
)
@pytest.mark.parametrize(("other", "value"), [("1.0", 1), ("nan", SPOILED)])
def test_a_limit_holds_on_every_rank(regex, order, tag, other, value):
    reader = MetricReader({"error": Threshold(max=0, regex=regex)})
    for rank in order:
        reader.read("algo-1" if tag else f"rank {rank}", [f"{(tag or '').format(rank)}error={['0.0', other][rank]}"])
    reader.read("rank 2", ["idle"])
    measured = reader.measurements()["error"]
    assert outcome(measured) == value
    assert re.match("(on )?(rank 1|process 1 of algo-1)", measured.problem or measured.rank)


@pytest.mark.parametrize(
    ("log", "value"),
    [
        ("1: e=9\n0: e=1", SPOILED),
        ("0: start\n0: e=9\n1: start\n1: e=1", SPOILED),
        ("srun: queued\n 0: e=1\n 1: e=1\n 0: e=9\n 1: e=1\ndone", SPOILED),
        ("0: e=9\n1: e=9\n0: e=2\n1: e=1", 1),
        # Counters
        ("0: e=9\n1: e=7\n2: e=1", 1),
        ("Epoch 1\n0: e=9\n1: e=9\nEpoch 2\n0: e=7\n1: e=1", 1),
        ("Training\n0: e=9\n0: saved\n1: e=1\n1: saved", 1),
        ("0: e=9\n50: e=9\n0: e=7\n50: e=1", 1),
    ],
)
def test_a_number_that_starts_each_line_may_be_a_task_of_srun(log, value):
    assert last(log, "e", max=5) == value
    if value == SPOILED:
        (fix,) = re.findall(r"regex: '([^']+)'", measure(log, "e", max=5).problem)
        assert last(log, "e", regex=fix) == 1
        assert last(re.sub(r"(?m)^ *(?=\d)", "rank ", log), "e", max=5) == 9


@pytest.mark.parametrize("text", ["", "12 500", "<Loss of 0.5>"])
def test_what_is_no_number_is_told_what_to_write(text):
    assert "print it as one plain number" in measure(f"loss: 0.1\nloss: {text}").problem


@pytest.mark.parametrize(
    "line",
    ["INFO rank={0} e={0}", "e={0} Rank: {0}", '{{"rank": {0}, "e": {0}}}', "INFO \x1b[36mrank\x1b[0m={0} e={0}"],
)
def test_a_field_named_rank_is_a_process_if_one_is_0(line):
    assert [last(steps(line, ranks), "e", max=9) for ranks in ([1, 0], [5, 3])] == [1, 3]


@pytest.mark.parametrize(
    ("keys", "value"),
    [({}, 5), ({"min": 0}, 1), ({"max": 10}, 9), ({"better": "higher"}, 1), ({"better": "higher", "max": 8}, 9)],
)
def test_the_worst_rank_gives_the_value(keys, value):
    assert last(["loss=5", "loss=1", "loss=9"], **keys) == value


@pytest.mark.parametrize(
    ("logs", "value"),
    [(["loss=1", "val loss=9"], 1), (["train loss=1", "val loss=2"], SPOILED), (["loss=9 ms", "loss=1 s"], SPOILED)],
)
def test_ranks_must_speak_of_the_same_thing(logs, value):
    assert last(logs, max=5) == value


def test_a_reason_never_shows_a_part_of_a_secret():
    secret = "".join(f"s{number}" for number in range(99))
    reader = MetricReader({"loss": Threshold()}, hide=lambda text: text.replace(secret, "***"))
    reader.read("rank 0", [f"token {secret}, loss=nan"])
    assert reader.measurements()["loss"].problem.endswith("('token ***, loss=nan')")


def test_the_reader_loads_neither_airflow_nor_an_sdk():
    code = "import sys, mlfleet.testjobs.judge.metrics; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"airflow", "botocore", "aiobotocore", "httpx"}.intersection(loaded)
