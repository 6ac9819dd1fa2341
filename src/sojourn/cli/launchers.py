"""Wraps the command of `run --mpi` or `run --pvm` in a launcher, so that the user needs no host file or variables."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from itertools import takewhile

from msgspec.structs import replace

from sojourn.errors import ErrorKind, SojournError
from sojourn.model.tasks import Launch
from sojourn.text import MIB

# The variables that mark a process as a rank.
_RANK_VARIABLES = (b"PMI_RANK=", b"OMPI_COMM_WORLD_RANK=", b"PVMEPID=", b"SOJOURN_PVM_MASTER=")
_MPIRUN = re.compile(r"(mpirun|mpiexec|orterun)(\.\w+)?")
# The options of mpirun that Sojourn sets itself.
_RESERVED_OPTIONS = {"-n", "--n", "-np", "--np", "-H", "-host", "--host", "-hosts", "-f"}
_RESERVED_OPTIONS |= {"-hostfile", "--hostfile", "-machinefile"}
_LIBRARIES = {"mpich": rb"libmpich\.so|libmpi\.so\.12\0", "openmpi": rb"libmpi\.so\.[2-9]0\0"}
_PACKAGES = {"mpich": "mpich", "openmpi": "openmpi-bin", None: "mpich or openmpi-bin"}
# For each MPI: mpirun's options, and the variables to set. Ranks use TCP and are not bound to cores, because neither
# shared memory nor a binding can follow a rank to another host.
_MPI = {
    "mpich": (
        '-launcher rsh -launcher-exec "$rsh" -hosts',
        {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "eth0", "FI_PROVIDER": "tcp"},
    ),
    "openmpi": (
        '--mca plm_rsh_agent "$rsh" --host',
        {
            "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
            "OMPI_MCA_pml": "ob1",
            "OMPI_MCA_btl": "tcp,self",
            "OMPI_MCA_regx": "naive",
            "OMPI_MCA_hwloc_base_binding_policy": "none",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        },
    ),
}
# Every pod has the usher library, without which MPICH may hang in MPI_Finalize: usher.c says why. By default,
# AddressSanitizer refuses to start after another preloaded library.
_USHER = """
export LD_PRELOAD="${LD_PRELOAD:+$LD_PRELOAD:}/run/sojourn/pod/usher.so"
export ASAN_OPTIONS="verify_asan_link_order=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}"
"""
# PVM writes the workers' output to the first daemon's log. The script follows that log, and strips the daemon's id, the
# time and the worker's id from each line.
_PVM = r"""
trap : HUP INT QUIT TERM USR1 USR2
printf '* ep=$SOJOURN_PVM_PATH wd=$SOJOURN_PVM_FOLDER\n' >/tmp/pvm.hosts
echo "$SOJOURN_BERTHS" | tr , '\n' >>/tmp/pvm.hosts
said=$(echo conf | pvm /tmp/pvm.hosts 2>&1)
case $said in
*"$SOJOURN_PVM_HOSTS host"*)
    daemon=$(pgrep -x 'pvmd3?')
    tail -n +1 -s 0.1 --pid "$daemon" -f "/tmp/pvml.$(id -u)" </dev/null |
        sed -un '/\] \(BEGIN\|EOF\)$/d; s/^\[t8[0-9a-f]*\] [0-9/]* [0-9:]* \[t[0-9a-f]*\] //p' &
    SOJOURN_PVM_MASTER=1 "$@"; status=$?;;
*) echo "sojourn: PVM did not start on all $SOJOURN_PVM_HOSTS hosts: $said" >&2; status=125;;
esac
(echo halt | pvm) >/dev/null 2>&1
wait
exit $status
"""


def for_mpi(launch: Launch, ranks: int) -> Launch:
    """Return the launch wrapped in the mpirun of the MPI that the program is linked with."""
    command, *rest = map(os.fsdecode, launch.arguments)
    if _MPIRUN.fullmatch(os.path.basename(command)):  # The user has named mpirun, perhaps with options.
        program, arguments, wanted = shutil.which(command), rest, None
        options = list(takewhile(lambda word: not shutil.which(word), rest))
        for option in _RESERVED_OPTIONS & {*options}:
            raise SojournError(f"Leave out {command}'s {option}: Sojourn sets the ranks and hosts.", ErrorKind.USAGE)
    else:
        wanted, arguments = _linked_mpi(command), [command, *rest]
        program = (wanted and shutil.which(f"mpirun.{wanted}")) or shutil.which("mpirun")
    if program is None or (kind := _kind_of(program)) is None or wanted not in (None, kind):
        found = f"{program} belongs to another MPI" if program else "there is no mpirun on PATH"
        raise SojournError(f"{command} needs {_PACKAGES[wanted]}, and {found}. Install that on every host.")
    mpirun_options, variables = _MPI[kind]
    script = f'program=$1 rsh=$2 n=$3; shift 3; exec "$program" {mpirun_options} "$SOJOURN_BERTHS" -n "$n" "$@"'
    script = _USHER + script if kind == "mpich" else script
    required = (program, *([] if arguments is rest else [command]))
    return _wrap(launch, script, (program, _rsh(), str(ranks), *arguments), variables, required)


def for_pvm(launch: Launch, hosts: int) -> Launch:
    """Return the launch wrapped in a script that starts PVM, runs the command as its master, and halts PVM."""
    if not shutil.which("pvm"):
        raise SojournError("There is no `pvm` on PATH. Install the package pvm on every host.")
    command, folder = os.fsdecode(launch.arguments[0]), os.fsdecode(launch.folder)
    program_folder = os.path.dirname(os.path.abspath(shutil.which(command) or command))
    variables = {
        "PVM_RSH": _rsh(),
        "PVM_ALLOW_ROOT": "1",
        "PVMDLOGMAX": str((1 << 31) - 1),
        "SOJOURN_PVM_HOSTS": str(hosts),
        "SOJOURN_PVM_FOLDER": folder,
        "SOJOURN_PVM_PATH": f"{program_folder}:{folder}:{os.environ.get('PATH', '')}",
    }
    return _wrap(launch, _PVM, tuple(map(os.fsdecode, launch.arguments)), variables, ("pvm", command))


def _wrap(
    launch: Launch, script: str, arguments: tuple[str, ...], variables: dict[str, str], required: tuple[str, ...]
) -> Launch:
    """Return a launch that runs the shell script with the given arguments and variables.

    The user's own variables come later, and so take precedence. Variables that mark a rank are removed, because they
    would come from an enclosing job.
    """
    inherited = (entry for entry in launch.environment if not entry.startswith(_RANK_VARIABLES))
    if not (launch.copies_in or shutil.which(required[-1])):
        raise SojournError(f"{required[-1]}: command not found.", ErrorKind.NO_SUCH_COMMAND)
    return replace(
        launch,
        arguments=tuple(map(os.fsencode, ("/bin/sh", "-c", script, "sojourn", *arguments))),
        environment=(*(os.fsencode(f"{name}={value}") for name, value in variables.items()), *inherited),
        required_commands=tuple(map(os.fsencode, required)),
    )


def _rsh() -> str:
    return os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "sojourn-rsh")


def _linked_mpi(command: str) -> str | None:
    """Return which MPI the program is linked with, judging by the library names near the start of its file."""
    with suppress(OSError), open(shutil.which(command) or command, "rb") as program:
        head = program.read(4 * MIB)
        return next((kind for kind, library in _LIBRARIES.items() if re.search(library, head)), None)
    return None


def _kind_of(mpirun: str) -> str | None:
    """Return which MPI an mpirun belongs to, judging by its --version."""
    with suppress(OSError, subprocess.SubprocessError):
        command = [mpirun, "--version"]
        version = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=20, check=False).stdout
        return "mpich" if b"HYDRA" in version else "openmpi" if re.search(rb"Open ?(MPI|RTE)", version) else None
    return None
