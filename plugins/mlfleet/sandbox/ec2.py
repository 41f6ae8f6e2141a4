"""What moto's EC2 lacks: client tokens, stockouts, limits and listings that lag."""

from __future__ import annotations

import base64
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from xml.etree import ElementTree

from defusedxml.ElementTree import fromstring

from mlfleet.sandbox.aws import AwsStandIn, error
from mlfleet.sandbox.server import Request, Response

_MAX_USER_DATA = 16384
#: The stockouts that EC2 lists among its server errors.
_SERVER_ERRORS = {
    f"Insufficient{what}Capacity" for what in ("", "Address", "Host", "Instance", "ReservedInstance", "Volume")
}


@dataclass
class Launched:
    id: str
    user_data: str
    instance_type: str | None
    subnet: str | None
    spot: bool
    at: float
    terminated: bool = False
    #: What EC2 does when the machine powers itself off.
    on_shutdown: str = "stop"


class Ec2Layer:
    """Mounts itself on ``aws``. New instances stay hidden for ``aws.faults.visibility_lag``."""

    def __init__(self, aws: AwsStandIn) -> None:
        self.aws = aws
        self.launched: dict[str, Launched] = {}
        #: Returns the error code with which a launch is refused, if it is. Its id is still empty.
        self.refuse: Callable[[Launched], str | None] = lambda _: None
        self.on_launch: list[Callable[[Launched], object]] = []
        self.on_terminate: list[Callable[[Launched], object]] = []
        self._replies: dict[tuple[str, str | None], tuple[dict[str, str], Response]] = {}
        self._lock = threading.RLock()
        aws.mount("ec2", self)

    @property
    def running(self) -> list[Launched]:
        return [each for each in list(self.launched.values()) if not each.terminated]

    def add_template(self, name: str, instance_type: str = "c5.large") -> str:
        """Create a launch template, and return its id."""
        data = {"ImageId": "ami-12c6146b", "InstanceType": instance_type}
        made = self.aws.client("ec2").create_launch_template(LaunchTemplateName=name, LaunchTemplateData=data)
        return str(made["LaunchTemplate"]["LaunchTemplateId"])

    def handle(self, request: Request) -> Response:
        serve = {"RunInstances": self._run, "DescribeInstances": self._describe, "TerminateInstances": self._terminate}
        with self._lock:
            return serve.get(request.form.get("Action", ""), self.aws.moto)(request)

    def _run(self, request: Request) -> Response:
        form = request.form
        token, subnet = form.get("ClientToken", ""), form.get("SubnetId")
        script = base64.b64decode(form.get("UserData", ""))
        if len(token) > 64 or not token.isascii():
            return error(request, "InvalidParameterValue", "The client token is over 64 ASCII characters.")
        if len(script) > _MAX_USER_DATA:
            return error(request, "InvalidParameterValue", f"User data is limited to {_MAX_USER_DATA} bytes")
        # A token holds within one zone, and here each subnet is taken for a zone of its own.
        if token and (earlier := self._replies.get((token, subnet))):
            if earlier[0] == form:
                return earlier[1]
            return error(request, "IdempotentParameterMismatch", "The client token was used with other parameters.")
        spot = form.get("InstanceMarketOptions.MarketType") == "spot"
        wanted = Launched("", script.decode(errors="replace"), form.get("InstanceType"), subnet, spot, time.time())
        wanted.on_shutdown = form.get("InstanceInitiatedShutdownBehavior", "stop")
        if code := self.refuse(wanted):
            status = 500 if code in _SERVER_ERRORS else 400
            return error(request, code, "The requested instance cannot be launched now.", status)
        response = self.aws.moto(request)
        if response.status == 200:
            self._replies[token, subnet] = form, response
            for found in fromstring(response.body).iterfind("{*}instancesSet/{*}item/{*}instanceId"):
                self.launched[str(found.text)] = made = replace(wanted, id=str(found.text))
                for listener in self.on_launch:
                    listener(made)
        return response

    def _describe(self, request: Request) -> Response:
        if refusal := self._not_found(request):
            return refusal
        response, hidden = self.aws.moto(request), self._hidden()
        if response.status != 200 or not hidden:
            return response
        root = fromstring(response.body)
        for reservations in root.iterfind("{*}reservationSet"):
            for reservation in list(reservations):
                if reservation.findtext("{*}instancesSet/{*}item/{*}instanceId") in hidden:
                    reservations.remove(reservation)
        return Response(200, ElementTree.tostring(root), {"Content-Type": "text/xml"})

    def _terminate(self, request: Request) -> Response:
        response = self._not_found(request) or self.aws.moto(request)
        if response.status == 200:
            for instance in filter(None, map(self.launched.get, _named(request))):
                instance.terminated = True
                for listener in self.on_terminate:
                    listener(instance)
        return response

    def _hidden(self) -> set[str]:
        return {each.id for each in self.launched.values() if not self.aws.faults.visible(each.at)}

    def _not_found(self, request: Request) -> Response | None:
        if late := self._hidden().intersection(_named(request)):
            return error(request, "InvalidInstanceID.NotFound", f"The instance ID '{min(late)}' does not exist")
        return None


def _named(request: Request) -> list[str]:
    return [value for key, value in request.form.items() if key.startswith("InstanceId.")]
