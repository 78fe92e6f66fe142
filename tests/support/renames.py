"""Renames, unbinds and rebinds the devices of an emulated host, as `ip`, `rdma` and drivers do."""


def rename_netdev(host, old, new):
    """Rename a network interface, like `ip link set OLD name NEW`."""
    (host.root / "ethtool" / new).write_bytes((host.root / "ethtool" / old).read_bytes())
    _rename_entry(host, "net", old, new)
    (host.root / "ethtool" / old).unlink()


def rename_function(host, function, new):
    """Rename an RDMA device, like `rdma dev set OLD name NEW`."""
    _rename_entry(host, "infiniband", function.name, new)
    host.write(f"sys/class/infiniband_verbs/{function.node.name}/ibdev", new)
    function.name = new


def unbind(host, nic, netdev):
    """Take a NIC's interface and PHC away, as when its driver is unbound."""
    host.unlist("net", netdev)
    nic.phc.remove()


def rebind(host, nic, netdev):
    """Bring an unbound NIC back with a new PHC, which shows another time. Return the new NIC."""
    phc = host.phc(nic.folder)
    host.netdev(netdev, nic.folder, phc)
    return nic._replace(phc=phc)


def _rename_entry(host, kind, old, new):
    link = host.sys / "class" / kind / old
    folder, target = link.resolve(), link.readlink()
    link.unlink()
    folder.rename(folder.with_name(new))
    link.with_name(new).symlink_to(target.with_name(new))
