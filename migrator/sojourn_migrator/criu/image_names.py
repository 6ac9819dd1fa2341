"""The file names of CRIU's images of open files, and the protobuf modules that read them."""

FILES_IMAGE, REMAPS_IMAGE, LOCKS_IMAGE = "files.img", "remap-fpath.img", "filelocks.img"
FILES_FORMAT, REMAPS_FORMAT, LOCKS_FORMAT = "images.fdinfo_pb2", "images.remap_file_path_pb2", "images.file_lock_pb2"
FORMATS = FILES_FORMAT, REMAPS_FORMAT, LOCKS_FORMAT
