"""Run a matrix's tests on this machine, with the runner, the judge and the policy of a real run."""
