"""CRIU saves only the first 32 groups of a netlink socket."""

import socket

from case import disturbed, expect

SOL_NETLINK, ADD_MEMBERSHIP, LIST_MEMBERSHIPS = 270, 1, 9
handle = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)
handle.bind((0, 0)), handle.setsockopt(SOL_NETLINK, ADD_MEMBERSHIP, 33)
disturbed()
expect(handle.getsockopt(SOL_NETLINK, LIST_MEMBERSHIPS, 8), bytes([0, 0, 0, 0, 1, 0, 0, 0]))
