"""A bond's packets are stamped by whichever port carried them."""

from collections.abc import Container

from phcsyncd.doctor.readings import Finding
from phcsyncd.linux import sysfs
from phcsyncd.sources.device import Device, find_device


def examine_bonds(devices: list[Device], in_real_time: Container[str]) -> list[Finding]:
    """`in_real_time` are the cards whose ports all show one hardware clock."""
    findings = []
    for bond, names in sysfs.bonds().items():
        ports = {name: port for name in names if (port := find_device(name, devices)) and port.phc}
        cards = {port.card or port.identity for port in ports.values()}
        is_one_clock = len(cards) == 1 and cards.pop() in in_real_time
        if len({port.phc for port in ports.values()}) > 1 and not is_one_clock:
            clocks = ", ".join(
                f"{name} has {port.ptp_path} ({port.label}.phc)" for name, port in ports.items()
            )
            text = (
                f"its ports' clocks differ: {clocks}; convert each packet's stamp on the clock of "
                "the port that carried it, or keep the PHCs together with phc2sys"
            )
            findings.append(Finding(bond, text, False))
    return findings
