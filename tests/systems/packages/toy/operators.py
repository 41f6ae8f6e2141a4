from mlfleet.core.jobs.lease import JobRef
from tests.core.toy import ToyGoal, ToyOperator


class PooledToyGoal(ToyGoal):
    def size(self):
        return "toy", 1

    async def job_ref(self):
        return JobRef(system="toy", name=self.memory.name)


class PooledToyOperator(ToyOperator):
    def __init__(self, *, ticket=None, **kwargs):
        super().__init__(**kwargs)
        self.ticket = ticket

    def goal(self, terms, context):
        return PooledToyGoal(terms=terms, request_hash="a", ticket=self.ticket)
