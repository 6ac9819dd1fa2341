"""The requests that commands and daemons send, and the records in their replies.

`commands` and `task_requests` hold what commands send, `reports` what hosts send to the balancer, `orders` what the
balancer sends to migrators, and `joining` what a new host sends. A command talks only to the *local migrator*, the
migrator on its own host, which passes requests on in the name of the command's user.

The type argument of `Call` is the type of a request's reply, and any request can get an error instead. The wire names
of requests and fields must never change: docs/contributing.md says how to change a message.
"""
