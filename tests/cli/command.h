// Runs the crossfuse command as a user would, in a folder of its own.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

#include "absl/strings/str_cat.h"

inline constexpr char kFaulty[] = " --plugin '" FAULTY_PLUGIN "'";

class CommandTest : public testing::Test {
 protected:
  void SetUp() override {
    folder_ = testing::TempDir() + "crossfuse_command_XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  // Returns all that it printed.
  std::string Run(const std::string& arguments, int status, const std::string& fault = "") {
    const std::string line =
        absl::StrCat("cd '", folder_, "' && ", before_, " CROSSFUSE_CACHE_DIR=$PWD FAULT=", fault,
                     " '" COMMAND "' ", arguments, " >output 2>&1");
    const int result = std::system(line.c_str());
    EXPECT_EQ(WEXITSTATUS(result), status) << arguments << "\n" << Read("output");
    return Read("output");
  }

  void Write(const std::string& name, const std::string& body) {
    std::ofstream(std::filesystem::path(folder_) / name) << body;
  }
  std::string Read(const std::string& name) {
    return (std::ostringstream() << std::ifstream(std::filesystem::path(folder_) / name).rdbuf())
        .str();
  }

  // Runs a shell's command in the folder, and returns whether it succeeded.
  bool Shell(const std::string& line) {
    return std::system(absl::StrCat("cd '", folder_, "' && ", line).c_str()) == 0;
  }

  std::string folder_;
  std::string before_;  // What the shell does before each run, such as "ulimit -f 1;".
};

// The bytes of a version 1 file, as NumPy lays them out.
inline std::string Npy(const std::string& header, const std::string& data) {
  return absl::StrCat("\x93NUMPY", std::string("\1\0v\0", 4), header,
                      std::string(117 - header.size(), ' '), "\n", data);
}

inline std::string Safetensors(const std::string& header, const std::string& data) {
  const uint64_t length = header.size();
  return absl::StrCat(absl::string_view(reinterpret_cast<const char*>(&length), 8), header, data);
}
