"""Divides the options in a command's --help into titled sections."""

from functools import partial
from typing import Any

import click

from gridtui.config.settings import SettingGroup


class _GroupedOption(click.Option):
    """An option that --help lists in the section `group`, without its numeric range."""

    def __init__(
        self, *args: Any, group: SettingGroup = SettingGroup.COMMON, **kwargs: Any
    ) -> None:
        super().__init__(*args, **kwargs)
        self.group = group

    def get_help_extra(self, ctx: click.Context) -> click.types.OptionHelpExtra:
        extra = super().get_help_extra(ctx)
        extra.pop("range", None)
        return extra


grouped_option = partial(click.option, cls=_GroupedOption)


class GroupedHelpCommand(click.Command):
    """A command whose --help has a section for each group. A plain option is in the first."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        records: dict[SettingGroup, list[tuple[str, str]]] = {group: [] for group in SettingGroup}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                group = option.group if isinstance(option, _GroupedOption) else SettingGroup.COMMON
                records[group].append(record)
        for group, group_records in records.items():
            if group_records:
                with formatter.section(group.value):
                    formatter.write_dl(group_records)
