from mlfleet.core.identity import fingerprint
from mlfleet.sagemaker import ProcessingJobOperator, StopTrainingJobOperator, TrainingJobOperator, TransformJobOperator
from mlfleet.sagemaker.api import TRANSFORM
from mlfleet.sagemaker.request import load_config
from mlfleet.sandbox.sagemaker.jobs import instances
from tests.janitor.yard import BUCKET, TYPE
from tests.sagemaker.samples import config, processing, transform
from tests.sweep.account import InAccount

OTHER_TYPE = "ml.c5.xlarge"


class Training(InAccount):
    operator, withdraws, completes = TrainingJobOperator, True, True
    file_argument = "config"

    def arguments(self):
        return {"config": config(), "print_log": False}

    def edited(self):
        return {"config": config(HyperParameters={"lr": "0.001"})}

    def ran_edit(self, result):
        return self.sagemaker.jobs[result["job_name"]].request.get("HyperParameters") == {"lr": "0.001"}

    def achieved(self, result):
        return self.sagemaker.jobs[result["job_name"]].status == "Completed"

    def stopped(self):
        return sum(status in ("Stopping", "Stopped") for status in self.statuses)

    def duplicates(self):
        return len(self.jobs[1:])

    def orphans(self):
        # A kill sends the stop and does not wait for it.
        return sum(job.status == "InProgress" or (job.live and not self.marked) for job in self.jobs)


class TrainingPastItsDeadline(Training):
    ending, withdraws, completes = "failed", False, False

    def before(self, call):
        if self.jobs and self.late_try != self.task.ti.try_number:
            self.late_try = self.task.ti.try_number
            self.clock.advance(601)

    def arguments(self):
        self.late_try = 0
        return super().arguments() | {"timeout": 600}


class TrainingOnATicket(Training):
    pools = (TYPE,)

    def furnish(self, yard):
        self.ticket = yard.acquire()

    def arguments(self):
        return super().arguments() | {"ticket": self.ticket}


class TrainingWithAFallback(TrainingOnATicket):
    pools = (TYPE, OTHER_TYPE)

    def arguments(self):
        return super().arguments() | {"fallback_instance_types": [OTHER_TYPE]}

    def finish(self, job):
        if TYPE in instances(job.request):
            self.sagemaker.move(job.name, "Failed", reason="CapacityError: Unable to provision requested capacity.")
        else:
            super().finish(job)

    def achieved(self, result):
        return super().achieved(result) and (len(self.yard.held()), len(self.yard.held(OTHER_TYPE))) == (0, 1)

    def duplicates(self):
        # A retry may ask again for a type that had no capacity. Only work that ran counts.
        return len([job for job in self.jobs if job.status != "Failed"][1:])


class TrainingOnItsOwnTicket(Training):
    pools = (TYPE,)

    def arguments(self):
        return super().arguments() | {"ticket_pool": BUCKET}

    def achieved(self, result):
        return super().achieved(result) and not self.yard.held()

    def orphans(self):
        # The instances of a job that is being stopped are freed by a later pass.
        return super().orphans() + (0 if self.marked and self.jobs else len(self.yard.held()))


class Processing(Training):
    operator, kind = ProcessingJobOperator, "Processing"

    def arguments(self):
        return {"config": processing(), "print_log": False}

    def edited(self):
        return {"config": processing(Environment={"LR": "0.001"})}

    def ran_edit(self, result):
        return "Environment" in self.sagemaker.jobs[result["job_name"]].request


class Transform(Training):
    operator, kind = TransformJobOperator, "Transform"

    def arguments(self):
        return {"config": transform(), "print_log": False}

    def edited(self):
        return {"config": transform({"PrimaryContainer": {"Image": "edited"}})}

    def ran_edit(self, result):
        # The model has gone with its job. Its name ends in a digest of its definition.
        edited = load_config(self.edited()["config"], TRANSFORM).request["Model"]
        return self.sagemaker.jobs[result["job_name"]].request["ModelName"].endswith(fingerprint(edited, 8))


class StopTraining(InAccount):
    operator = StopTrainingJobOperator

    def furnish(self, yard):
        yard.sagemaker.add_job("doomed")

    def arguments(self):
        return {"job_name": "doomed"}

    def achieved(self, result):
        return self.statuses == ["Stopped"]
