"""Imports the parts of a framework that an integration builds on, or says what is wrong with the one that is here."""

import importlib
import importlib.util
import operator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Framework:
    integration: str
    name: str
    versions: str
    package: str

    def load(self, module_name: str, *members: str) -> Any:
        """Gives the module, which has these members. A name may have dots."""
        suitable = f"{self.integration} is written for {self.name} {self.versions}"
        if importlib.util.find_spec(self.package) is None:
            raise ModuleNotFoundError(f"{suitable}, and no {self.name} is installed in this Python.", name=self.package)
        try:
            module = importlib.import_module(module_name)
            for member in members:
                operator.attrgetter(member)(module)
        except (ImportError, AttributeError) as error:
            version = getattr(importlib.import_module(self.package), "__version__", "of unknown version")
            lack = f"The {self.name} here, {version}, lacks what it builds on: {error}"
            raise ImportError(f"{suitable}. {lack}") from error
        return module
