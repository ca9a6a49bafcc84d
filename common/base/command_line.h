// Flags, subcommands, help and exit statuses, alike for every program. CLI11 is slow to compile,
// so it stays behind this header.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"

namespace CLI {  // NOLINT(readability-identifier-naming): the library's name.
class App;
}  // namespace CLI

namespace lockstep {

class CommandLine {
 public:
  // A name without dashes is a positional argument. What a variable holds is shown as its default.
  class Command {
   public:
    Command& Flag(const std::string& name, bool& value, const std::string& help);
    Command& Option(const std::string& name, std::string& value, const std::string& placeholder,
                    const std::string& help);
    Command& Option(const std::string& name, int& value, int min, int max, const std::string& help);
    Command& Option(const std::string& name, double& value, double min, double max,
                    const std::string& help);
    // May be repeated.
    Command& Option(const std::string& name, std::vector<std::string>& values,
                    const std::string& placeholder, const std::string& help);
    // These two apply to the option before them.
    Command& Required();
    Command& FromEnvironment(const std::string& variable);
    void Action(std::function<absl::Status()> action);

   private:
    friend class CommandLine;
    Command(CommandLine& line, CLI::App& app) : line_(line), app_(app) {}

    CommandLine& line_;
    CLI::App& app_;
  };

  // `examples` ends the help.
  CommandLine(const std::string& program, const std::string& summary, const std::string& examples);
  ~CommandLine();

  // Its action runs when no subcommand is given.
  Command root();
  Command Add(const std::string& name, const std::string& summary, const std::string& examples);

  // Runs the chosen action and prints its error. Gives the exit status: 0 for success, 2 for bad
  // usage or INVALID_ARGUMENT, and 1 for any other failure.
  int Run(int argc, char** argv);

 private:
  std::unique_ptr<CLI::App> app_;
  std::function<absl::Status()> chosen_;
};

}  // namespace lockstep
