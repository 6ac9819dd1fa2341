"""The page stream carries a task's memory, files and images, in order, from one migrator to another.

The stream is a series of chunks. Each chunk has a list of pieces, which describe its content, and one payload of bytes.
Memory is identified by process and address, and never by its position in an image, so that the stream can carry a page
before the dump as well as after it, and more than once.
"""
