cmake_minimum_required(VERSION 3.18)
project(host CXX)

# Python only says where the headers and libraries are. The program does not link it.
find_package(Python REQUIRED COMPONENTS Interpreter)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import torch; print(torch.utils.cmake_prefix_path, end='')"
                OUTPUT_VARIABLE TORCH_PREFIX)
execute_process(COMMAND ${Python_EXECUTABLE} -c "import op_builder; print(*op_builder.__path__, end='')"
                OUTPUT_VARIABLE OP_BUILDER_FOLDER)
find_package(Torch REQUIRED PATHS ${TORCH_PREFIX})

add_executable(main main.cpp)
target_compile_features(main PRIVATE cxx_std_20)
target_include_directories(main PRIVATE ${OP_BUILDER_FOLDER}/csrc/include)
target_link_libraries(main PRIVATE ${TORCH_LIBRARIES} ${CMAKE_DL_LIBS})
