"""The process that renders clients' templates stays within its memory limit."""

import psutil
import pytest

from outrider.api.inputs.template_process import MAX_BYTES, TemplateProcess


@pytest.mark.slow
def test_compiled_templates_do_not_pile_up():
    templates = TemplateProcess()
    sizes = []
    for number in range(40):
        unused = f"{{# {number} {'x' * 2**23} #}}"
        assert templates.render([{"role": "user"}], chat_template=unused + "{{ messages[0].role }}") == "user"
        if templates._process.poll() is None:
            sizes.append(psutil.Process(templates._process.pid).memory_info().vms)
    assert len(sizes) < 40 and max(sizes) - min(sizes) < MAX_BYTES
