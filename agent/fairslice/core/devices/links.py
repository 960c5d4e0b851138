"""How the GPUs of a node are joined."""

from collections.abc import Callable, Iterable

from fairslice.core.messages import Message


class Links(Message):
    """None is unknown, or none. A group goes by the index of its first GPU, and has at least two."""

    nvlink_group: int | None = None  # NVLink joins each of its GPUs to each other
    pcie_group: int | None = None  # they reach each other through PCIe switches alone
    numa_node: int | None = None
    nvlink_domain: str | None = None  # NVLink joins the GPUs that have the same one, across nodes

    @property
    def groups(self) -> tuple[int | None, ...]:
        """The closest kind first."""
        return self.nvlink_group, self.pcie_group, self.numa_node


NO_LINKS = Links()


def groups_of(indexes: Iterable[int], are_joined: Callable[[int, int], bool]) -> dict[int, int]:
    """By index. Each GPU is put in the first group to all of which it is joined, so a mesh is cut up."""
    groups: list[list[int]] = []
    for index in sorted(indexes):
        if group := next((each for each in groups if all(are_joined(other, index) for other in each)), None):
            group.append(index)
        else:
            groups.append([index])
    return {index: group[0] for group in groups if len(group) > 1 for index in group}
