"""Switches hosts on and off, runs commands on them and controls their daemons, on either backend."""
