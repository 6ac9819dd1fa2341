"""Finds the installed CRIU, drives it, and reads its images."""
