"""Logs a job's changes to files, and undoes them. All of this code blocks, and runs with the ids of the job's user.

A job has one log on each file system that it changes. The log is divided into *intervals*, each of which begins at a
mark. An interval holds what each changed name and byte was at that mark, and not the changes themselves.
"""
