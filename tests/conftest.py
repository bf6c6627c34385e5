from qrgame.oracle.queries import installed_solvers


def pytest_report_header():
    found = [name for name, installed in installed_solvers().items() if installed]
    return f"the oracle's conformance tests run on: {', '.join(found)}"
