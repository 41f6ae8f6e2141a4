import importlib
import pkgutil

import pytest
from airflow.sdk import BaseOperator, BaseSensorOperator

import mlfleet
from mlfleet.testjobs import suite_dag
from tests.sweep import agents, endpoints, experiments, nodes, reshards, slurm_jobs, tickets, training
from tests.sweep.harness import leaves_doubt
from tests.sweep.mishaps import Mishap

SCENARIOS = [
    training.Training,
    training.TrainingPastItsDeadline,
    training.TrainingOnATicket,
    training.TrainingWithAFallback,
    training.TrainingOnItsOwnTicket,
    training.Processing,
    training.Transform,
    training.StopTraining,
    endpoints.Endpoint,
    endpoints.EndpointOnItsOwnTicket,
    endpoints.EndpointWithAFallback,
    endpoints.EndpointThatNeverServes,
    endpoints.EndpointPastItsDeadline,
    endpoints.DeleteEndpoint,
    reshards.Reshard,
    reshards.AbortReshard,
    tickets.CreatePool,
    tickets.ChangeLimit,
    tickets.Acquire,
    tickets.Update,
    tickets.Release,
    slurm_jobs.SlurmJob,
    slurm_jobs.CancelSlurmJob,
    nodes.Resume,
    nodes.Suspend,
    nodes.Sync,
    agents.LaunchAgents,
    agents.RetireAgents,
    reshards.Janitor,
    experiments.ExperimentOnSageMaker,
    experiments.ExperimentWithAnEndpoint,
    experiments.ExperimentOnSlurm,
]
#: These start no work. The first two write their run's files under fixed names, the third sends messages, and the last
#: skips tasks.
NOTHING_TO_SWEEP = {"PlanTestsOperator", "ReportOperator", "NotifyOperator", "SupersedeOperator"}
#: These only read.
NOTHING_TO_SWEEP |= {"CheckRunOperator", "CheckPoolOperator"}

#: These take too long, for their many writes or their set-up, for CI to play every mishap.
SLOW = {
    endpoints.EndpointOnItsOwnTicket,
    endpoints.EndpointWithAFallback,
    endpoints.EndpointThatNeverServes,
    endpoints.EndpointPastItsDeadline,
    endpoints.DeleteEndpoint,
    training.TrainingOnATicket,
    training.TrainingWithAFallback,
    training.TrainingOnItsOwnTicket,
    tickets.Acquire,
    nodes.Resume,
    agents.LaunchAgents,
    agents.RetireAgents,
    reshards.Janitor,
    experiments.ExperimentOnSageMaker,
    experiments.ExperimentWithAnEndpoint,
    experiments.ExperimentOnSlurm,
}


def each_scenario(mark_of_the_slow=()):
    cases = [pytest.param(each, id=each.__name__, marks=mark_of_the_slow if each in SLOW else ()) for each in SCENARIOS]
    return pytest.mark.parametrize("scenario", cases)


def check(sweep, chosen):
    if breaches := list(sweep.breaches(chosen)):
        pytest.fail("\n".join(breaches), pytrace=False)
    assert sweep.fired.total(), "no mishap was planned"


@pytest.mark.long
@each_scenario()
def test_doubt_about_any_write_keeps_the_contract(sweep_of, scenario):
    check(sweep_of(scenario), leaves_doubt)


@pytest.mark.long
@pytest.mark.timeout(3600)
@each_scenario(pytest.mark.exhaustive)
def test_any_other_mishap_at_any_call_keeps_the_contract(sweep_of, scenario):
    def chosen(point, mishap):
        # A death at a read is played with changes to follow, and by itself in the deferred tier.
        other = not leaves_doubt(point, mishap) and (point.writes or mishap is not Mishap.DIE_AFTER)
        return other and not sweep.scenario.is_swept_elsewhere(point)

    check(sweep := sweep_of(scenario), chosen)


@pytest.mark.long
@pytest.mark.timeout(3600)
@each_scenario()
def test_a_death_or_a_mark_at_any_call_of_a_deferred_task_keeps_the_contract(sweep_of, scenario):
    # The other mishaps meet the same loop in a triggerer as on a worker.
    check(sweep_of(scenario, deferrable=True), lambda _, mishap: mishap in (Mishap.DIE_AFTER, Mishap.MARK_FAILED))


def test_every_exported_operator_is_swept():
    packages = [each.name for each in pkgutil.iter_modules(mlfleet.__path__) if each.ispkg]
    modules = [importlib.import_module(f"mlfleet.{name}") for name in packages if name != "ui"]
    exported = [getattr(module, name) for module in modules for name in getattr(module, "__all__", ())]
    exported += [type(task) for task in suite_dag().tasks]
    operators = {each for each in exported if isinstance(each, type) and issubclass(each, BaseOperator)}
    changing = {each.__name__ for each in operators if not issubclass(each, BaseSensorOperator)}
    assert changing - NOTHING_TO_SWEEP == {scenario.operator.__name__ for scenario in SCENARIOS}
