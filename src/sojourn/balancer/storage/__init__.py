"""The balancer's store, in SQLite or in etcd, and the election of a leader."""
