"""Compute Engine and Cloud TPU: all calls to them, and the translation of their errors."""

from mlfleet.slurm.google.api import DEFAULT_CONN_ID
from mlfleet.slurm.google.errors import AlreadyExists, GoogleCause, InUse, NotFound
from mlfleet.slurm.google.hook import GoogleHook, request_id
from mlfleet.slurm.google.model import Group, InstanceTemplate, Operation, Policy, Reservation, ResizeRequest, Tpu, Vm
