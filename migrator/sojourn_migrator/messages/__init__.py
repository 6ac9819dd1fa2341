"""The requests and records that migrators, keepers and user helpers exchange.

A request is a subclass of `Call`, whose type argument is the type of the reply. A reply of type None only confirms that
the request was carried out. Any request can also be answered with an error.
"""
