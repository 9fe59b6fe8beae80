from setuptools import find_packages, setup

setup(
    name="kvcache",
    version="0.1.0",
    description="A prefix KV cache that measures whether it makes LLM requests wait less",
    python_requires=">=3.11",
    packages=find_packages(include=["kvcache", "kvcache.*"]),
    package_data={"kvcache": ["py.typed"]},
    install_requires=["numpy>=2.2"],
    extras_require={
        "bench": ["asv==0.6.6", "asv_runner==0.3.2", "rich>=13", "virtualenv"],
        "test": ["hypothesis", "mypy", "pytest", "ruff"],
    },
)
