"""What `run --mpi` and `run --pvm` put in front of a command, so that it needs no host file and no variables."""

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

_MARKS = (b"PMI_RANK=", b"OMPI_COMM_WORLD_RANK=", b"PVMEPID=", b"SOJOURN_PVM_MASTER=")
_MPIRUN = re.compile(r"(mpirun|mpiexec|orterun)(\.\w+)?")
_OURS = {"-n", "--n", "-np", "--np", "-H", "-host", "--host", "-hosts", "-f", "-hostfile", "--hostfile", "-machinefile"}
_LIBRARIES = {"mpich": rb"libmpich\.so|libmpi\.so\.12\0", "openmpi": rb"libmpi\.so\.[2-9]0\0"}
_PACKAGES = {"mpich": "mpich", "openmpi": "openmpi-bin", None: "mpich or openmpi-bin"}
# Ranks talk TCP, since shared memory cannot follow one of two that move apart. Nor can a binding to a core.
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
# Every pod has the usher, without which MPICH may hang in MPI_Finalize: usher.c says why. AddressSanitizer would refuse
# to start behind it.
_USHER = """
export LD_PRELOAD="${LD_PRELOAD:+$LD_PRELOAD:}/run/sojourn/pod/usher.so"
export ASAN_OPTIONS="verify_asan_link_order=0${ASAN_OPTIONS:+:$ASAN_OPTIONS}"
"""
# Workers' output goes to the first daemon's log, each line after the daemon's id, the time and the worker's id.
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
    command, *rest = map(os.fsdecode, launch.arguments)
    if _MPIRUN.fullmatch(os.path.basename(command)):  # named by the user, with options of its own
        program, arguments, wanted = shutil.which(command), rest, None
        options = list(takewhile(lambda word: not shutil.which(word), rest))
        for option in _OURS & {*options}:
            raise SojournError(
                f"Leave out {command}'s {option}: Sojourn gives it its ranks and hosts.", ErrorKind.USAGE
            )
    else:
        wanted, arguments = _linked_mpi(command), [command, *rest]
        program = (wanted and shutil.which(f"mpirun.{wanted}")) or shutil.which("mpirun")
    if program is None or (kind := _kind_of(program)) is None or wanted not in (None, kind):
        found = f"{program} is not of it" if program else "there is no mpirun on PATH"
        raise SojournError(f"{command} needs {_PACKAGES[wanted]}, and {found}. Install that on every host.")
    ours, variables = _MPI[kind]
    script = f'program=$1 rsh=$2 n=$3; shift 3; exec "$program" {ours} "$SOJOURN_BERTHS" -n "$n" "$@"'
    script = _USHER + script if kind == "mpich" else script
    needs = (program, *([] if arguments is rest else [command]))
    return _through(launch, script, (program, _rsh(), str(ranks), *arguments), variables, needs)


def for_pvm(launch: Launch, hosts: int) -> Launch:
    if not shutil.which("pvm"):
        raise SojournError("There is no `pvm` on PATH. Install the package pvm on every host.")
    command, folder = os.fsdecode(launch.arguments[0]), os.fsdecode(launch.folder)
    beside = os.path.dirname(os.path.abspath(shutil.which(command) or command))
    variables = {
        "PVM_RSH": _rsh(),
        "PVM_ALLOW_ROOT": "1",
        "PVMDLOGMAX": str((1 << 31) - 1),
        "SOJOURN_PVM_HOSTS": str(hosts),
        "SOJOURN_PVM_FOLDER": folder,
        "SOJOURN_PVM_PATH": f"{beside}:{folder}:{os.environ.get('PATH', '')}",
    }
    return _through(launch, _PVM, tuple(map(os.fsdecode, launch.arguments)), variables, ("pvm", command))


def _through(
    launch: Launch, script: str, arguments: tuple[str, ...], variables: dict[str, str], needs: tuple[str, ...]
) -> Launch:
    """The user's own variables come later, and so win. A rank's marks must not come from the job around it."""
    inherited = (entry for entry in launch.environment if not entry.startswith(_MARKS))
    if not (launch.copies_in or shutil.which(needs[-1])):
        raise SojournError(f"{needs[-1]}: command not found.", ErrorKind.NO_SUCH_COMMAND)
    return replace(
        launch,
        arguments=tuple(map(os.fsencode, ("/bin/sh", "-c", script, "sojourn", *arguments))),
        environment=(*(os.fsencode(f"{name}={value}") for name, value in variables.items()), *inherited),
        needs=tuple(map(os.fsencode, needs)),
    )


def _rsh() -> str:
    return os.path.join(os.path.dirname(os.path.realpath(sys.argv[0])), "sojourn-rsh")


def _linked_mpi(command: str) -> str | None:
    with suppress(OSError), open(shutil.which(command) or command, "rb") as program:
        head = program.read(4 * MIB)
        return next((kind for kind, library in _LIBRARIES.items() if re.search(library, head)), None)
    return None


def _kind_of(mpirun: str) -> str | None:
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run(
            [mpirun, "--version"], capture_output=True, stdin=subprocess.DEVNULL, timeout=20, check=False
        ).stdout
        return "mpich" if b"HYDRA" in said else "openmpi" if re.search(rb"Open ?(MPI|RTE)", said) else None
    return None
