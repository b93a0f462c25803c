import os
import sys

from setuptools import setup

import op_builder

sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))

from fastsilu.builders import SiluCPU, SiluCUDA

setup(ext_modules=[SiluCPU().builder(), SiluCUDA().builder()], cmdclass={"build_ext": op_builder.BuildExtension})
