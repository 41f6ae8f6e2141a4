"""Install the power program as an administrator would."""

import sys
from importlib.resources import files

SOURCE = files("mlfleet.slurm") / "power_program.py"
PROGRAMS = {
    "ResumeProgram": "mlfleet-resume",
    "SuspendProgram": "mlfleet-suspend",
    "ResumeFailProgram": "mlfleet-resume-fail",
}


def install(folder, python=sys.executable):
    """Return the lines for slurm.conf. With -I -S the program can import only the standard library."""
    folder.mkdir(parents=True, exist_ok=True)
    program = folder / "power_program.py"
    program.write_text(f"#!{python} -IS\n{SOURCE.read_text()}")
    program.chmod(0o755)
    for name in PROGRAMS.values():
        (folder / name).symlink_to(program)
    return {setting: folder / name for setting, name in PROGRAMS.items()}


def configure(folder, more="", **settings):
    lines = "".join(f"{key} = {value}\n" for key, value in settings.items())
    (folder / "mlfleet.conf").write_text(f"[airflow]\n{lines}{more}")
