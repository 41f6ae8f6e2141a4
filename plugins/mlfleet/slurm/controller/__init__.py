"""The Slurm controller, reached by ``scontrol`` here, by ``scontrol`` over SSH, or by slurmrestd."""

from mlfleet.slurm.controller.hook import DEFAULT_CONN_ID, SlurmHook, connect, shared_nodes
from mlfleet.slurm.controller.model import POWER_FLAGS, Node, NodeChange, SlurmJob
from mlfleet.slurm.controller.protocol import Controller, Refused, Unsupported
from mlfleet.slurm.controller.resume_data import ResumeData, ResumeJob
