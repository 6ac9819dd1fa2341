"""Tasks reach each other by name, wherever they are and however they move, and nobody else's tasks do."""

import random

import pytest

from tests.cluster.lab import BY_HAND, until

HOSTS = ("h1", "h2", "h3")
ECHO = """if True:
    import socket, socketserver, sys
    class Echo(socketserver.StreamRequestHandler):
        def handle(self):
            for line in self.rfile: self.wfile.write(line)
    server = socketserver.ThreadingTCPServer((sys.argv[1] or socket.gethostname(), 8888), Echo)
    print("serving", flush=True), server.serve_forever()
"""


def echo_server(lab, address="", **options):
    job = lab.start("python3", "-c", ECHO, address, **{"user": "user1", **options})
    lab.await_output(job, "serving")
    return job


def reaches(lab, name, on, user, port=8888):
    call = f"import socket; socket.create_connection(('{name}', {port}), 2)"
    return lab.sh("h1", "sojourn", "run", "--on", on, "python3", "-c", call, user=user, expect=None).returncode == 0


def test_a_checksummed_stream_survives_50_moves_of_either_end_and_of_both_at_once(fresh):
    server = fresh.start("python3", "stream.py", "serve", user="user1")
    fresh.await_output(server, "serving")
    client = fresh.start("python3", "stream.py", f"{server}-0", on="h2", user="user1")
    fresh.await_output(client, "set")
    dice, places, moves = random.Random(1), {server: "h1", client: "h2"}, 0
    while moves < 50:
        ends = dice.choice([[server], [client], [server, client]])
        places |= {end: dice.choice([host for host in HOSTS if host != places[end]]) for end in ends}
        for migrate in [fresh.begin("h3", "migrate", end, places[end]) for end in ends]:
            assert migrate.wait(60) == 0, (migrate.stderr.read(), fresh.logs_of(server), fresh.logs_of(client))
        moves += len(ends)
    (fresh.shared / "stop").touch()
    fresh.sh("h1", "sojourn", "wait", server, client)
    assert [fresh.logs_of(end) for end in (server, client)] == ["serving\nset\nwhole\n", "set\nwhole\nanswered\n"]


def test_a_connect_during_a_long_freeze_waits_for_it(fresh):
    job = echo_server(fresh)
    fresh.throttle("h2", "3mbit")
    migrate = fresh.begin("h1", "migrate", job, "h2", "--mode", "stop")
    until(lambda: fresh.show(job)["holds"] == ["move"], "the freeze")
    call = f"import socket; s = socket.create_connection(('{job}-0', 8888)); s.send(b'hi\\n'); print(s.recv(9))"
    assert fresh.sh("h3", "sojourn", "run", "--on", "h3", "python3", "-c", call, user="user1").stdout == "b'hi\\n'\n"
    assert migrate.wait(60) == 0


def test_what_a_task_sent_just_before_its_end_arrives(fresh):
    slow = "import socket, time; s = socket.create_server(('', 9000)); print('set'); c = s.accept()[0]; time.sleep(2)"
    reader = fresh.start("python3", "-uc", f"{slow}; print(len(c.makefile('rb').read()))", user="user1")
    fresh.await_output(reader, "set")
    fresh.start(
        "python3",
        "-c",
        f"import socket; socket.create_connection(('{reader}-0', 9000)).sendall(bytes(1 << 20))",
        on="h2",
        user="user1",
    )
    fresh.sh("h1", "sojourn", "wait", reader)
    assert fresh.logs_of(reader) == f"set\n{1 << 20}\n"


def test_a_move_waits_for_a_closed_connection_to_deliver(fresh):
    reading = """if True:
        import os, socket, time
        listener = socket.create_server(("", 9000)); listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        print("set"); connection = listener.accept()[0]
        while not os.path.exists("go"): time.sleep(0.05)
        time.sleep(6), print(len(connection.makefile("rb").read()))
    """
    reader = fresh.start("python3", "-uc", reading, user="user1")
    fresh.await_output(reader, "set")
    writing = f"import socket, time; c = socket.create_connection(('{reader}-0', 9000)); c.setblocking(False); "
    writing += "sent = c.send(bytes(1 << 24)); c.close(); print(sent); time.sleep(600)"
    writer = fresh.start("python3", "-uc", writing, on="h2", user="user1")
    fresh.await_output(writer, "\n")
    (fresh.shared / "go").touch()
    fresh.move(writer, "h3")
    fresh.sh("h1", "sojourn", "wait", reader)
    assert fresh.logs_of(reader) == f"set\n{fresh.logs_of(writer)}"


@pytest.mark.parametrize("half_closed", [False, True])
def test_a_moved_connection_sends_at_once_and_in_whole_segments(lab, half_closed):
    serving = f"""if True:
        import os, socket, struct, time
        listener = socket.create_server(("", 9000)); print("set"); connection = listener.accept()[0]
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_WINDOW_CLAMP, 1 << 16)  # whose low 16 bits are 0
        connection.recv(1 << 20, socket.MSG_WAITALL), connection.sendall(bytes(1 << 22)), connection.recv(4)
        size = lambda: connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG)
        before = size(); print("sent")
        while not os.path.exists("go-{half_closed}"): time.sleep(0.05)
        (window,) = struct.unpack_from("I", connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 232), 228)
        connection.sendall(bytes(1 << 23)); print(window >= 32768, size() == before > 1000)
    """
    calling = f"""if True:
        import socket, sys
        connection = socket.socket(); connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 200_000)
        connection.connect((sys.argv[1], 9000)); connection.sendall(bytes(1 << 20))
        reader = connection.makefile("rb"); reader.read(1 << 22)
        connection.shutdown(socket.SHUT_WR) if {half_closed} else connection.send(b"more")
        print(len(reader.read()))
    """
    server = lab.start("python3", "-uc", serving, user="user1")
    lab.await_output(server, "set")
    client = lab.start("python3", "-c", calling, f"{server}-0", on="h2", user="user1")
    lab.await_output(server, "sent")
    lab.move(server, "h3")
    (lab.shared / f"go-{half_closed}").touch()
    lab.sh("h1", "sojourn", "wait", server, client)
    assert (lab.logs_of(server), lab.logs_of(client)) == ("set\nsent\nTrue True\n", f"{1 << 23}\n")


def test_names_work_both_ways_and_for_tasks_that_start_later(lab):
    look = "import socket, sys; print(socket.gethostbyaddr(socket.gethostbyname(input()))[0])"
    earlier = lab.begin(
        "h1",
        "sojourn",
        "run",
        "--on",
        "h3",
        "--name",
        "earlier",
        "python3",
        "-c",
        look,
        user="user1",
        stdin=-1,
        text=True,
    )
    lab.await_name("earlier")
    job = echo_server(lab)
    assert earlier.communicate(f"{job}-0\n", 60)[0] == f"{job}-0\n"


def test_only_the_same_users_tasks_reach_a_task(lab):
    job = echo_server(lab)
    address = lab.show(job)["address"]
    for host in ("h1", "h2"):
        assert reaches(lab, address, host, "user1")
        assert not reaches(lab, address, host, "user2")
    assert "fwd to" in lab.sh("h1", "nft", "list", "table", "netdev", "sojourn").stdout  # so that was by the short cut


def test_users_who_are_configured_together_reach_each_other(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND + '[network]\ntogether = [["user1", "user2"]]\n')
    job = echo_server(lab)
    assert reaches(lab, f"{job}-0", "h2", "user2")
    assert not reaches(lab, lab.show(job)["address"], "h2", None)


def test_not_even_roots_task_can_take_anothers_address(lab):
    job, other = echo_server(lab, user=None), lab.start("sleep", "600", on="h3")
    call = f"""python3 -c 'import socket, sys; socket.create_connection(("{job}-0", 8888), 2, (sys.argv[1], 0))'"""
    stolen = lab.show(other)["address"]
    script = f"{call} '' || exit 9; ip address add {stolen}/16 dev eth0; {call} {stolen}"
    assert "timed out" in lab.sh("h1", "sojourn", "run", "--on", "h2", "sh", "-c", script, expect=1).stderr


def test_neither_a_task_nor_a_user_nor_the_site_can_write_into_the_tunnels(lab):
    packet = "b'\\x08\\0\\0\\0\\xdf\\xff\\xff\\0' + b'\\xff' * 6 + b'\\x02' * 60"
    send = ("python3", "-c", f"import socket; socket.socket(type=2).sendto({packet}, ('10.77.0.2', 4789))")
    received = lambda: int(lab.sh("h2", "cat", "/sys/class/net/sojourn0/statistics/rx_packets").stdout)  # noqa: E731
    before = received()
    lab.sh("h1", *send, user="user1", expect=None)
    lab.sh("h2", *send, user="user1", expect=None)
    for host in ("h1", "h2"):
        lab.sh("h1", "sojourn", "run", "--on", host, *send, user="user1", expect=None)
    lab.begin("site", *send, as_owner=True).wait(60)
    assert received() == before
    lab.sh("h1", *send)
    assert received() == before + 1


@pytest.mark.parametrize("address", ["127.0.0.1", "0.0.0.0", ""])
def test_a_forwarded_connection_survives_moves_and_a_restart_of_the_migrator(fresh, address):
    job = echo_server(fresh, address)
    forward = fresh.begin("h3", "sojourn", "forward", job, "8888", user="user1")
    assert forward.stdout.readline() == b"127.0.0.1:8888\n"
    talk = "exec 3<>/dev/tcp/127.0.0.1/8888; while read a; do echo $a >&3; read -u3 b || exit 1; echo $b; done"
    client = fresh.begin("h3", "bash", "-c", talk, user="user1", stdin=-1, bufsize=0)
    for host in (None, "h2", "h3", "h1"):
        fresh.move(job, *filter(None, [host]))
        if host == "h1":
            fresh.daemon("h3", "migrator", "kill")
        client.stdin.write(b"hello\n")
        assert client.stdout.readline() == b"hello\n"
    fresh.daemon("h3", "migrator", "start")
    assert fresh.sh("h3", "bash", "-c", talk, user="user1", input="again\n").stdout == "again\n"
    assert fresh.sh("h3", "bash", "-c", talk, user="user2", input="mine\n", expect=None).stdout == ""
    client.stdin.close()
    fresh.sh("h1", "sojourn", "cancel", job)
    assert forward.wait(60) == 0
    until(lambda: "sj" not in fresh.sh("h3", "ls", "/sys/class/net").stdout, "its link and segment to go")


def finding(lab, host):
    (overlay,) = [one for one in lab.ask(host, "sojourn", "doctor", expect=None) if one["check"] == "overlay"]
    return overlay


FIREWALLS = {
    "ufw": "cp /usr/share/ufw/ufw.conf /usr/share/ufw/iptables/*.rules /etc/ufw;"
    "ufw allow 7422:7424/tcp; ufw --force enable",
    # The rules that Docker's daemon makes.
    "Docker": "iptables -N DOCKER-USER; iptables -A FORWARD -j DOCKER-USER; iptables -P FORWARD DROP",
}


@pytest.mark.parametrize("firewall", FIREWALLS)
def test_doctor_finds_a_firewall_in_the_way_and_its_commands_fix_it(fresh, firewall):
    assert finding(fresh, "h2")["state"] == "ok"
    fresh.unpack_debs("h2")
    links = "; ".join(
        f"ln -sf xtables-nft-multi /usr/sbin/ip{six}tables{end}" for six in ("", "6") for end in ("", "-restore")
    )
    fresh.sh("h2", "sh", "-ec", f"{links}; {FIREWALLS[firewall]}")
    job, found = echo_server(fresh, on="h2"), finding(fresh, "h2")
    assert (found["state"], f"rules of {firewall} drop it" in found["message"]) == ("failed", True)
    if firewall == "ufw":
        assert "UDP port 4789 of h2" in finding(fresh, "h1")["message"]
        assert not reaches(fresh, f"{job}-0", "h1", "user1")
    for line in found["message"].splitlines():
        fresh.sh("h2", "sh", "-ec", line.partition("Run: ")[2])
    assert finding(fresh, "h2")["state"] == "ok"
    assert reaches(fresh, f"{job}-0", "h1", "user1")


def test_removal_leaves_the_hosts_network_as_it_was(fresh):
    job = fresh.start("sleep", "600", on="h2")
    assert "Stop it first" in fresh.sh("h2", "sojourn", "setup", "--remove", expect=3).stderr
    fresh.daemon("h2", "migrator", "kill")
    assert "Tasks still use" in fresh.sh("h2", "sojourn", "setup", "--remove", expect=3).stderr
    fresh.daemon("h2", "migrator", "start")
    fresh.move(job, "h1")
    fresh.daemon("h2", "migrator", "kill")
    fresh.sh("h2", "sojourn", "setup", "--remove")
    assert (
        fresh.sh("h2", "sh", "-c", "nft list ruleset; ls /sys/class/net; ip route | grep 10.201; true").stdout
        == "eth0\nlo\n"
    )


def test_a_range_that_collides_with_the_sites(fresh):
    fresh.daemon("h2", "migrator", "kill")
    fresh.sh("h2", "ip", "route", "add", "10.201.7.0/24", "via", "10.77.0.254")
    assert "10.201.0.0/16 collides with 10.201.7.0/24" in fresh.sh("h2", "sojourn-migrator", expect=2).stderr


def test_a_range_that_runs_out_starts_no_half_job(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND + '[network]\nrange = "10.201.0.0/29"\n')
    assert "Widen network.range" in lab.sh("h1", "sojourn", "run", "-n", "5", "touch", "ran", expect=125).stderr
    assert (lab.ask("h1", "sojourn", "ps", "--all"), (lab.shared / "ran").exists()) == ([], False)
    lab.sh("h1", "sojourn", "run", "-n", "4", "true")


def test_a_task_that_writes_to_one_that_has_ended_is_told_so(lab):
    job = lab.start(
        "python3", "-uc", "import socket; s = socket.create_server(('', 9000)); print('set'); s.accept()", user="user1"
    )
    lab.await_output(job, "set")
    write = f"import socket, time; s = socket.create_connection(('{job}-0', 9000)); "
    write += "time.sleep(1); s.sendall(bytes(1 << 26))"
    errors = lab.sh("h1", "sojourn", "run", "--on", "h2", "python3", "-c", write, user="user1", expect=1).stderr
    assert "Broken pipe" in errors or "reset by peer" in errors


def test_a_local_port_that_is_taken_is_named(lab):
    job = lab.start("sleep", "600", user="user1")
    forward = ("h1", "sojourn", "forward", "--local", "9100", job, "9000")
    assert b"9100" in lab.begin(*forward, user="user1").stdout.readline()
    said = lab.sh(*forward, user="user1", expect=1).stderr
    assert "The local port 9100 cannot be had: Address already in use. Choose one with --local." in said


@pytest.mark.parametrize(
    ("ending", "seen"), [("", "8000000"), ("c.setsockopt(1, 13, b'\\1' + bytes(7))", "ConnectionResetError")]
)
def test_a_forwarded_stream_ends_as_the_task_ended_it(lab, ending, seen):
    serve = "import socket; s = socket.create_server(('127.0.0.1', 9000)); print('set'); c = s.accept()[0]"
    job = lab.start("python3", "-uc", f"{serve}; c.sendall(bytes(8_000_000)); {ending}", on="h2", user="user1")
    lab.await_output(job, "set")
    port = lab.begin("h1", "sojourn", "forward", "--local", "0", job, "9000", user="user1").stdout.readline()[10:]
    read = f"""if True:
        import socket, time
        c, total = socket.create_connection(("127.0.0.1", {int(port)})), 0
        while data := c.recv(1 << 16):
            total += len(data)
            time.sleep(0.02)
        print(total)
    """
    done = lab.sh("h1", "python3", "-c", read, user="user1", expect=None)
    assert seen in done.stdout + done.stderr


def test_a_host_that_was_no_router_does_not_become_one(fresh):
    for host in ("h2", "h3"):
        fresh.daemon(host, "migrator", "kill")
        fresh.sh(host, "sh", "-ec", f"sojourn setup --remove; echo {int(host == 'h3')} >/proc/sys/net/ipv4/ip_forward")
        fresh.daemon(host, "migrator", "start")
    assert fresh.begin("site", "python3", "servers.py", "10.77.0.254", as_owner=True).stdout.readline() == b"serving\n"
    call = "import socket; socket.create_connection(('10.77.0.254', 8000), 2)"
    for router, status in ((2, 1), (3, 0)):
        fresh.sh("h1", "ip", "route", "replace", "10.77.0.254", "via", f"10.77.0.{router}")
        fresh.sh("h1", "python3", "-c", call, expect=status)


def test_the_addresses_of_forwards_are_free_again_once_they_end_or_their_host_is_forgotten(own_lab, tmp_path):
    lab = own_lab.open(tmp_path, config=BY_HAND + '[network]\nrange = "10.201.0.0/29"\n')
    job = lab.start("sleep", "600")
    forwards = {host: lab.begin(host, "sojourn", "forward", job, "8000") for host in ("h2", "h3")}
    for host, forward in forwards.items():
        assert forward.stdout.readline()
        lab.sh(host, "sojourn", "drain", host)  # This returns once the balancer has had a new heartbeat.

    def fits(count):
        return lab.sh("h1", "sojourn", "run", "--on", "h1", "-n", str(count), "true", expect=None).returncode == 0

    assert not fits(2)
    forwards["h2"].terminate()
    until(lambda: fits(2), "the address of the forward that has ended")
    lab.crash("h3")
    assert not fits(3)
    lab.sh("h1", "sojourn", "forget", "h3")
    assert fits(3)
