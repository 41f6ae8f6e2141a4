from mlfleet.core.inputs import config
from mlfleet.core.registry.systems import Extra, Panel, Place, System, UserFile, form_field


class Shelf(Place):
    toy_conn_id: str = "toy"

    @property
    def label(self):
        return f"Toys ({self.toy_conn_id})"

    async def check(self):
        return f"Live toy jobs: {len(await SYSTEM.live_jobs(self))}"


SYSTEM = System(
    extra=Extra("toy"),
    connection_types=[{"connection-type": "toy", "conn-fields": {"colour": form_field("Colour")}}],
    files=[UserFile(lambda path: (config.load(Shelf, path, "shelf"), "A shelf of toys"), folder="toy")],
    places=("toys", Shelf),
    job_kinds={"toy": "mlfleet.toy.inventory:TOY_JOBS"},
    panel=Panel("mlfleet.toy", "Toys", per_place=True),
)
